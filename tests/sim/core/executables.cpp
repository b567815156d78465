// Instantiating, updating and replaying a graph.
#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "capture.h"
#include "copies.h"
#include "modules.h"

namespace sim
{

// Every node, with those of child graphs, in the order of issue as far as the edges allow.
struct Schedule {
    struct Turn {
        Node contents;
        std::vector<size_t> after; // the turns that it waits for
    };
    std::vector<Turn> turns;
    std::vector<UserReference> user_objects;
};

void (*run_step)(uint64_t step) = nullptr;

namespace
{

using Turns = std::vector<size_t>;

// Appends the graph's nodes behind `start`, and their turns to `all`. False if it cannot be done.
bool add_turns(const Graph &graph, const Turns &start, Schedule &schedule, Turns &all)
{
    schedule.user_objects.insert(schedule.user_objects.end(), graph.user_objects.begin(),
                                 graph.user_objects.end());
    std::unordered_map<const GraphNode *, Turns> ends;
    std::vector<const GraphNode *> waiting(graph.nodes.rbegin(), graph.nodes.rend());
    const auto is_unplaced = [&](const Edge &edge) { return ends.count(edge.from) == 0; };
    while (!waiting.empty()) {
        const GraphNode *node = waiting.back();
        const auto unplaced = std::find_if(node->edges.begin(), node->edges.end(), is_unplaced);
        if (unplaced != node->edges.end()) {
            if (waiting.size() > 2 * graph.nodes.size()) {
                return false; // the edges make a circle
            }
            waiting.push_back(unplaced->from);
            continue;
        }
        waiting.pop_back();
        if (ends.count(node) != 0) {
            continue;
        }
        Turns after = node->edges.empty() ? start : Turns{};
        for (const Edge &edge : node->edges) {
            after.insert(after.end(), ends[edge.from].begin(), ends[edge.from].end());
        }
        Turns &end = ends[node];
        if (node->child == nullptr) {
            end = {schedule.turns.size()};
            schedule.turns.push_back({node->contents, after});
        } else if (end = after; !add_turns(*node->child, after, schedule, end)) {
            return false;
        }
        all.insert(all.end(), end.begin(), end.end());
    }
    return true;
}

CUresult plan(Graph &executable)
{
    auto schedule = std::make_shared<Schedule>();
    Turns all;
    if (!add_turns(executable, {}, *schedule, all)) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    executable.schedule = schedule;
    return CUDA_SUCCESS;
}

std::vector<const GraphNode *> real_nodes(const Graph &graph, bool only_exits)
{
    std::unordered_set<const GraphNode *> inner;
    for (const GraphNode *node : graph.nodes) {
        for (const Edge &edge : node->edges) {
            inner.insert(edge.from);
        }
    }
    std::vector<const GraphNode *> found;
    for (const GraphNode *node : graph.nodes) {
        if (node->contents.step == nullptr && !(only_exits && inner.count(node) != 0)) {
            found.push_back(node);
        }
    }
    return found;
}

// As cuda.h has it: exit nodes are paired in order, and then each pair's dependencies.
CUgraphExecUpdateResult compare(const Graph &present, const Graph &next)
{
    constexpr auto changed = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    std::vector<const GraphNode *> olds = real_nodes(present, true);
    std::vector<const GraphNode *> news = real_nodes(next, true);
    if (real_nodes(present, false).size() != real_nodes(next, false).size() ||
        olds.size() != news.size()) {
        return changed;
    }
    std::unordered_map<const GraphNode *, const GraphNode *> partners;
    for (size_t index = 0; index < olds.size(); index++) {
        const GraphNode &old = *olds[index];
        const GraphNode &fresh = *news[index];
        if (const auto [partner, is_new] = partners.emplace(&old, &fresh); !is_new) {
            if (partner->second != &fresh) {
                return changed;
            }
            continue;
        }
        if (type_of(old) != type_of(fresh)) {
            return CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
        }
        if (old.edges.size() != fresh.edges.size() ||
            (old.child != nullptr &&
             compare(*old.child, *fresh.child) != CU_GRAPH_EXEC_UPDATE_SUCCESS)) {
            return changed;
        }
        for (size_t edge = 0; edge < old.edges.size(); edge++) {
            if (!(old.edges[edge] == Edge{old.edges[edge].from, fresh.edges[edge].data})) {
                return changed;
            }
            olds.push_back(old.edges[edge].from);
            news.push_back(fresh.edges[edge].from);
        }
    }
    return CU_GRAPH_EXEC_UPDATE_SUCCESS;
}

Graph *find_executable(const void *handle)
{
    Graph *graph = find_graph(handle);
    return graph != nullptr && graph->schedule != nullptr ? graph : nullptr;
}

void replay_node(const Node &node, Stream &stream)
{
    if (node.step != nullptr) {
        const Unlock unlock;
        run_step(*node.step);
        return;
    }
    if (node.marker.kind == Item::Kind::marker) {
        enqueue(stream, node.marker);
        return;
    }
    CUresult fault = take_expected_assert(node.kind, node.name.c_str());
    if (const CUresult injected = spring_trap(stream, node.kind, node.name.c_str())) {
        fault = injected;
    }
    if (fault == CUDA_SUCCESS && node.work != nullptr && node.work->kind == Work::Kind::kernel &&
        !node.work->function->alive) {
        fault = CUDA_ERROR_INVALID_PC;
    }
    if (fault == CUDA_SUCCESS && node.work != nullptr && needs_freed_memory(*node.work)) {
        fault = CUDA_ERROR_ILLEGAL_ADDRESS;
    }
    if (fault != CUDA_SUCCESS) {
        enqueue(stream, {Item::Kind::launch, fault, nullptr, 0, 0});
    } else if (node.work != nullptr) {
        Work *work = new_work(node.work->kind);
        *work = *node.work;
        enqueue(stream, {Item::Kind::launch, CUDA_SUCCESS, work, 0, 0});
    }
}

// Kept only while there is an overshoot to simulate.
struct QueuedReplay {
    const Stream *stream;
    uint64_t end;
    std::vector<Turns> after;
    std::vector<uint64_t> positions; // of each turn's item, or `never` if it has none
    std::vector<bool> is_node;
};

auto &queued_replays = *new std::vector<QueuedReplay>;

void remember(const Stream &stream, const Schedule &schedule, std::vector<uint64_t> positions)
{
    const auto is_over = [](const QueuedReplay &one) { return one.stream->completed >= one.end; };
    queued_replays.erase(std::remove_if(queued_replays.begin(), queued_replays.end(), is_over),
                         queued_replays.end());
    QueuedReplay queued{&stream, stream.issued, {}, std::move(positions), {}};
    for (const Schedule::Turn &turn : schedule.turns) {
        queued.after.push_back(turn.after);
        queued.is_node.push_back(turn.contents.step == nullptr);
    }
    queued_replays.push_back(std::move(queued));
}

int64_t run_past(const QueuedReplay &replay, size_t guilty, Stream &stream, int64_t allowance)
{
    constexpr int64_t unrelated = -1;
    std::vector<int64_t> distances(replay.after.size(), unrelated);
    int64_t farthest = distances[guilty] = 0;
    for (size_t turn = guilty + 1; turn < distances.size(); turn++) {
        for (const size_t earlier : replay.after[turn]) {
            if (distances[earlier] != unrelated && replay.is_node[turn]) {
                distances[turn] = std::max(distances[turn], distances[earlier] + 1);
            }
        }
        farthest = std::max(farthest, distances[turn]);
        if (distances[turn] <= allowance && replay.positions[turn] != never) {
            const Item &item = stream.ring[replay.positions[turn] % queue_depth];
            if (item.kind == Item::Kind::launch && item.target != nullptr) {
                finish(*static_cast<Work *>(item.target));
            }
        }
    }
    return std::max<int64_t>(allowance - farthest, 0);
}

} // namespace

int64_t overshoot_replay(Stream &stream, int64_t allowance)
{
    for (const QueuedReplay &replay : queued_replays) {
        const auto &positions = replay.positions;
        const auto guilty = std::find(positions.begin(), positions.end(), stream.completed - 1);
        if (replay.stream == &stream && guilty != positions.end()) {
            return run_past(replay, guilty - positions.begin(), stream, allowance);
        }
    }
    return allowance;
}

CUresult instantiate(const void *handle, Graph **executable)
{
    TRY(clone_graph(handle, executable));
    const CUresult failure = plan(**executable);
    if (failure != CUDA_SUCCESS) {
        destroy_graph(*executable);
    }
    return failure;
}

CUresult update_executable(const void *handle, const void *graph,
                           CUgraphExecUpdateResultInfo *outcome)
{
    Graph *executable = find_executable(handle);
    const Graph *next = find_graph(graph);
    if (executable == nullptr || next == nullptr || outcome == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    *outcome = {compare(*executable, *next), nullptr, nullptr};
    if (outcome->result != CU_GRAPH_EXEC_UPDATE_SUCCESS) {
        return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
    }
    Graph *copy = nullptr;
    TRY(clone_graph(next, &copy));
    std::swap(executable->nodes, copy->nodes);
    std::swap(executable->user_objects, copy->user_objects);
    destroy_graph(copy);
    return plan(*executable);
}

CUresult update_child(const void *handle, const void *node, const void *child)
{
    Graph *executable = find_executable(handle);
    const Graph *next = find_graph(child);
    if (executable == nullptr || next == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    for (GraphNode *own : executable->nodes) {
        if (own->original == node && own->child != nullptr &&
            compare(*own->child, *next) == CU_GRAPH_EXEC_UPDATE_SUCCESS) {
            destroy_graph(own->child);
            TRY(clone_graph(next, &own->child));
            return plan(*executable);
        }
    }
    return CUDA_ERROR_INVALID_VALUE;
}

CUresult replay(const void *handle, Stream &stream, const char *name)
{
    Graph *executable = find_executable(handle);
    if (executable == nullptr) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    if (stream.capture != nullptr) {
        return spoil(*stream.capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    }
    // Held here: a step runs without the lock, so the executable may be destroyed meanwhile.
    const std::shared_ptr<const Schedule> schedule = executable->schedule;
    // An executable's replays run one at a time, whatever their streams.
    if (Stream *last = executable->last_stream;
        last != nullptr && last != &stream && last->completed < executable->last_position) {
        enqueue(stream, {Item::Kind::wait, CUDA_SUCCESS, last, executable->last_position, 0});
    }
    TRY(launch(stream, Launch::graph, name));
    std::vector<uint64_t> positions;
    for (const Schedule::Turn &turn : schedule->turns) {
        const uint64_t before = stream.issued;
        replay_node(turn.contents, stream);
        positions.push_back(stream.issued != before ? stream.issued - 1 : never);
    }
    if (state.settings.overshoot != 0) {
        remember(stream, *schedule, std::move(positions));
    }
    // A replay holds the user objects until it is over, even if the graph is destroyed before.
    if (!schedule->user_objects.empty()) {
        Work *ending = new_work(Work::Kind::copy);
        ending->transfer = {};
        ending->user_objects = schedule->user_objects;
        enqueue(stream, {Item::Kind::launch, CUDA_SUCCESS, ending, 0, 0});
    }
    if (executable->schedule == schedule) {
        executable->last_stream = &stream;
        executable->last_position = stream.issued;
    }
    return state.launch_blocking ? wait_until(stream, stream.issued) : CUDA_SUCCESS;
}

} // namespace sim
