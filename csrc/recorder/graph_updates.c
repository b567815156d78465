#include "graph_updates.h"
#include "captured.h"
#include "graph_shape.h"
#include "os/system.h"

typedef struct Marked {
    CUgraphExec executable;
    Shape *shape;
    struct Marked *next;
} Marked;

static Marked *marked; /* newest first */
static Lock lock = LOCK_INITIALIZER;

static Marked **link_to(CUgraphExec executable)
{
    Marked **link = &marked;
    while (*link && (*link)->executable != executable)
        link = &(*link)->next;
    return link;
}

void updates_note_shape(CUgraphExec executable, CUgraph graph)
{
    if (!captured_any_marker())
        return;
    Shape *shape = graph ? shape_read(graph) : NULL;
    Marked *added = shape && shape_has_markers(shape) ? malloc(sizeof *added) : NULL;
    lock_acquire(&lock);
    Marked **link = link_to(executable);
    Marked *earlier = *link;
    if (earlier)
        *link = earlier->next;
    if (added) {
        *added = (Marked){executable, shape, marked};
        marked = added;
    }
    lock_release(&lock);
    if (!added)
        shape_free(shape);
    if (earlier)
        shape_free(earlier->shape);
    free(earlier);
}

static CUgraph fitted_clone(CUgraph graph, const Shape *wanted)
{
    Shape *shape = shape_read(graph);
    bool differs = shape && (wanted ? !shapes_are_equal(shape, wanted) : shape_has_markers(shape));
    shape_free(shape);
    CUgraph clone = NULL;
    if (!differs || CU(cuGraphClone, &clone, graph).code)
        return NULL;
    if (shape_impose(clone, wanted))
        return clone;
    (void)CU(cuGraphDestroy, clone);
    return NULL;
}

CUgraph updates_fit(CUgraphExec executable, CUgraphNode node, CUgraph graph)
{
    if (!captured_any_marker())
        return NULL;
    lock_acquire(&lock);
    const Marked *known = *link_to(executable);
    const Shape *wanted = known ? known->shape : NULL;
    CUgraph clone = fitted_clone(graph, wanted && node ? shape_of_child(wanted, node) : wanted);
    lock_release(&lock);
    return clone;
}

void updates_after_fork(void)
{
    lock_reset(&lock);
    marked = NULL;
}
