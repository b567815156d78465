#include "graph_shape.h"

typedef struct {
    size_t from; /* a node's index */
    CUgraphEdgeData data;
} Edge;

typedef struct {
    CUgraphNode handle;
    CUgraphNodeType type;
    CUfunction marker; /* NULL for a node of the program's */
    CUgraph child_graph;
    Shape *child;
    Edge *edges; /* into it, in the order by which an update pairs them */
    size_t edge_count;
} Node;

/* Nodes are in the driver's order. It is taken to be the same for two captures of the same work. */
struct Shape {
    size_t count;
    Node nodes[];
};

static Shape *new_shape(size_t count)
{
    Shape *shape = calloc(1, sizeof *shape + count * sizeof(Node));
    if (shape)
        shape->count = count;
    return shape;
}

void shape_free(Shape *shape)
{
    for (size_t i = 0; shape && i < shape->count; i++) {
        shape_free(shape->nodes[i].child);
        free(shape->nodes[i].edges);
    }
    free(shape);
}

static bool add_edge(Node *node, Edge edge)
{
    Edge *edges = realloc(node->edges, (node->edge_count + 1) * sizeof *edges);
    if (!edges)
        return false;
    edges[node->edge_count++] = edge;
    node->edges = edges;
    return true;
}

typedef struct {
    CUgraphNode handle;
    size_t index;
} NodeIndex;

static int by_handle(const void *one, const void *other)
{
    uintptr_t first = (uintptr_t)((const NodeIndex *)one)->handle;
    uintptr_t second = (uintptr_t)((const NodeIndex *)other)->handle;
    return (first > second) - (first < second);
}

/* Edges have had data since 12.3, and the older forms of these calls fail rather than lose it. */
static Status get_edges(CUgraphNode node, CUgraphNode *from, CUgraphEdgeData *data, size_t *count)
{
    return driver.cuGraphNodeGetDependencies_v2
               ? CU(cuGraphNodeGetDependencies_v2, node, from, data, count)
               : CU(cuGraphNodeGetDependencies, node, from, count);
}

static Status link_nodes(CUgraph graph, CUgraphNode from, CUgraphNode to, CUgraphEdgeData data)
{
    return driver.cuGraphAddDependencies_v2
               ? CU(cuGraphAddDependencies_v2, graph, &from, &to, &data, 1)
               : CU(cuGraphAddDependencies, graph, &from, &to, 1);
}

static Status unlink_nodes(CUgraph graph, CUgraphNode from, CUgraphNode to, CUgraphEdgeData data)
{
    return driver.cuGraphRemoveDependencies_v2
               ? CU(cuGraphRemoveDependencies_v2, graph, &from, &to, &data, 1)
               : CU(cuGraphRemoveDependencies, graph, &from, &to, 1);
}

static bool read_edges(Node *node, const NodeIndex *places, size_t place_count)
{
    size_t count = 0;
    if (get_edges(node->handle, NULL, NULL, &count).code)
        return false;
    if (!count)
        return true;
    CUgraphNode *from = (CUgraphNode *)calloc(count, sizeof *from);
    CUgraphEdgeData *data = calloc(count, sizeof *data);
    bool is_read = from && data && !get_edges(node->handle, from, data, &count).code;
    for (size_t i = 0; is_read && i < count; i++) {
        const NodeIndex *place =
            bsearch(&(NodeIndex){from[i], 0}, places, place_count, sizeof *places, by_handle);
        is_read = place && add_edge(node, (Edge){place->index, data[i]});
    }
    free((void *)from);
    free(data);
    return is_read;
}

static bool read_contents(Node *node)
{
    if (CU(cuGraphNodeGetType, node->handle, &node->type).code)
        return false;
    if (node->type == CU_GRAPH_NODE_TYPE_GRAPH) {
        if (CU(cuGraphChildGraphNodeGetGraph, node->handle, &node->child_graph).code)
            return false;
        node->child = shape_read(node->child_graph);
        return node->child != NULL;
    }
    /* A kernel that the driver will not describe is not ours. */
    CUDA_KERNEL_NODE_PARAMS kernel = {0};
    if (node->type == CU_GRAPH_NODE_TYPE_KERNEL &&
        !CU(cuGraphKernelNodeGetParams_v2, node->handle, &kernel).code &&
        is_marker_kernel(kernel.func))
        node->marker = kernel.func;
    return true;
}

Shape *shape_read(CUgraph graph)
{
    size_t count = 0;
    Shape *shape = CU(cuGraphGetNodes, graph, NULL, &count).code ? NULL : new_shape(count);
    if (!shape || !count)
        return shape;
    CUgraphNode *handles = (CUgraphNode *)calloc(count, sizeof *handles);
    NodeIndex *places = calloc(count, sizeof *places);
    bool is_read = handles && places && !CU(cuGraphGetNodes, graph, handles, &count).code &&
                   count == shape->count;
    for (size_t i = 0; is_read && i < count; i++) {
        shape->nodes[i].handle = handles[i];
        places[i] = (NodeIndex){handles[i], i};
    }
    if (is_read)
        qsort(places, count, sizeof *places, by_handle);
    for (size_t i = 0; is_read && i < count; i++)
        is_read = read_contents(&shape->nodes[i]) && read_edges(&shape->nodes[i], places, count);
    free((void *)handles);
    free(places);
    if (is_read)
        return shape;
    shape_free(shape);
    return NULL;
}

const Shape *shape_of_child(const Shape *shape, CUgraphNode handle)
{
    for (const Node *node = shape->nodes; node < shape->nodes + shape->count; node++) {
        if (node->handle == handle)
            return node->child;
    }
    return NULL;
}

bool shape_has_markers(const Shape *shape)
{
    for (const Node *node = shape->nodes; node < shape->nodes + shape->count; node++) {
        if (node->marker || (node->child && shape_has_markers(node->child)))
            return true;
    }
    return false;
}

static bool nodes_are_equal(const Node *one, const Node *other)
{
    if (one->type != other->type || one->marker != other->marker ||
        one->edge_count != other->edge_count)
        return false;
    for (size_t i = 0; i < one->edge_count; i++) {
        const Edge *first = &one->edges[i];
        const Edge *second = &other->edges[i];
        if (first->from != second->from ||
            memcmp(&first->data, &second->data, sizeof first->data) != 0)
            return false;
    }
    return !one->child || shapes_are_equal(one->child, other->child);
}

bool shapes_are_equal(const Shape *one, const Shape *other)
{
    bool are_equal = one->count == other->count;
    for (size_t i = 0; are_equal && i < one->count; i++)
        are_equal = nodes_are_equal(&one->nodes[i], &other->nodes[i]);
    return are_equal;
}

/* Gives `node` the edges that `edge` of `shape` would have been, had there been no markers. */
static bool add_plain_edges(Node *node, const Shape *shape, Edge edge, const size_t *plain_index)
{
    const Node *from = &shape->nodes[edge.from];
    for (size_t i = 0; from->marker && i < from->edge_count; i++) {
        if (!add_plain_edges(node, shape, (Edge){from->edges[i].from, edge.data}, plain_index))
            return false;
    }
    if (from->marker)
        return true;
    edge.from = plain_index[edge.from];
    if (from->type != CU_GRAPH_NODE_TYPE_KERNEL)
        edge.data = (CUgraphEdgeData){0}; /* only kernels overlap */
    for (size_t i = 0; i < node->edge_count; i++) {
        if (node->edges[i].from == edge.from &&
            memcmp(&node->edges[i].data, &edge.data, sizeof edge.data) == 0)
            return true;
    }
    return add_edge(node, edge);
}

/* The program's own nodes, with nothing of what is inside child graphs. */
static Shape *without_markers(const Shape *shape)
{
    size_t *plain_index = calloc(shape->count + 1, sizeof *plain_index);
    if (!plain_index)
        return NULL;
    for (size_t i = 0; i < shape->count; i++)
        plain_index[i + 1] = plain_index[i] + !shape->nodes[i].marker;
    Shape *plain = new_shape(plain_index[shape->count]);
    for (size_t i = 0; plain && i < shape->count; i++) {
        const Node *node = &shape->nodes[i];
        if (node->marker)
            continue;
        Node *copy = &plain->nodes[plain_index[i]];
        *copy =
            (Node){.handle = node->handle, .type = node->type, .child_graph = node->child_graph};
        for (size_t edge = 0; plain && edge < node->edge_count; edge++) {
            if (!add_plain_edges(copy, shape, node->edges[edge], plain_index)) {
                shape_free(plain);
                plain = NULL;
            }
        }
    }
    free(plain_index);
    return plain;
}

static Status remove_edges_and_markers(CUgraph graph, const Shape *shape)
{
    const Node *end = shape->nodes + shape->count;
    for (const Node *node = shape->nodes; node < end; node++) {
        for (const Edge *edge = node->edges; edge < node->edges + node->edge_count; edge++)
            TRY(unlink_nodes(graph, shape->nodes[edge->from].handle, node->handle, edge->data));
    }
    for (const Node *node = shape->nodes; node < end; node++) {
        if (node->marker)
            TRY(CU(cuGraphDestroyNode, node->handle));
    }
    return STATUS_OK;
}

static Status add_idle_marker(CUgraph graph, CUfunction marker, CUgraphNode *node)
{
    MarkLaunch idle = {0};
    void *parameters[] = {&idle};
    CUDA_KERNEL_NODE_PARAMS kernel = {.func = marker, .kernelParams = parameters};
    kernel.gridDimX = kernel.gridDimY = kernel.gridDimZ = 1;
    kernel.blockDimX = kernel.blockDimY = kernel.blockDimZ = 1;
    return CU(cuGraphAddKernelNode_v2, node, graph, NULL, 0, &kernel);
}

/* `graph` holds the nodes of `plain`, and no edges. */
static bool rebuild(CUgraph graph, const Shape *plain, const Shape *wanted)
{
    CUgraphNode *handles = (CUgraphNode *)calloc(wanted->count + 1, sizeof *handles);
    const Node *own = plain->nodes;
    bool is_done = handles != NULL;
    for (size_t i = 0; is_done && i < wanted->count; i++) {
        const Node *node = &wanted->nodes[i];
        if (node->marker) {
            is_done = !add_idle_marker(graph, node->marker, &handles[i]).code;
        } else {
            is_done = !own->child_graph || shape_impose(own->child_graph, node->child);
            handles[i] = own++->handle;
        }
    }
    for (size_t i = 0; is_done && i < wanted->count; i++) {
        const Node *node = &wanted->nodes[i];
        for (size_t edge = 0; is_done && edge < node->edge_count; edge++)
            is_done = !link_nodes(graph, handles[node->edges[edge].from], handles[i],
                                  node->edges[edge].data)
                           .code;
    }
    free((void *)handles);
    return is_done;
}

bool shape_impose(CUgraph graph, const Shape *wanted)
{
    Shape *present = shape_read(graph);
    Shape *plain = present ? without_markers(present) : NULL;
    Shape *plain_wanted = plain && wanted ? without_markers(wanted) : NULL;
    bool is_alike = plain && (!wanted || (plain_wanted && shapes_are_equal(plain, plain_wanted)));
    bool is_done = is_alike && !remove_edges_and_markers(graph, present).code &&
                   rebuild(graph, plain, wanted ?: plain);
    shape_free(present);
    shape_free(plain);
    shape_free(plain_wanted);
    return is_done;
}
