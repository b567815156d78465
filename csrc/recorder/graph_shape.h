/* A graph's nodes and edges, and which of the nodes are markers. Nothing here needs the GIL. */
#ifndef CUDADBG_GRAPH_SHAPE_H
#define CUDADBG_GRAPH_SHAPE_H

#include "gpu/device.h"

typedef struct Shape Shape;

/* NULL if it cannot be read. Child graphs are read too. */
Shape *shape_read(CUgraph graph);
void shape_free(Shape *shape);

/* The shape of the child graph in that node, which belongs to `shape`; or NULL. */
const Shape *shape_of_child(const Shape *shape, CUgraphNode handle);

bool shape_has_markers(const Shape *shape);
bool shapes_are_equal(const Shape *one, const Shape *other);

/* Takes the markers out of `graph`, and puts in idle ones where `wanted` has them, unless that is
 * NULL. It fails, leaving the graph half changed, if the two differ in more than their markers. */
bool shape_impose(CUgraph graph, const Shape *wanted);

#endif
