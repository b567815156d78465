/* The writer is a short-lived process that shares this one's memory. It reads frames and ring
 * entries that running threads may be changing, and writes to a disk that may hang. If it crashes
 * or is stuck, that ends only the writer, and the program still dies of its own signal. */
#include "writer_process.h"
#include "checks/slots.h"
#include "frames.h"
#include "json.h"
#include "os/system.h"
#include "recorder/attribution.h"
#include "recorder/unseen.h"

#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WRITE_MS = 2000, MOST_SUSPECTS = 6, MOST_SOURCES = 64, STACK_BYTES = 256 * 1024 };
typedef enum { WRITTEN, REFUSED, CRASHED, STUCK } Outcome;

static const char DRAFT_SUFFIX[] = ".draft";

typedef struct {
    const Facts *facts;
    bool with_stacks;
} Task;

static char *keep(char **end, const char *text, const char *suffix)
{
    char *start = *end;
    *end = stpcpy(stpcpy(start, text), suffix) + 1;
    return start;
}

PreparedReport *prepared_report_new(const char *path, const char *header, const char *written,
                                    const char *not_written, bool reports_sigterm)
{
    size_t text = 2 * strlen(path) + strlen(header) + strlen(written) + strlen(not_written) + 4;
    PreparedReport *made = malloc(sizeof *made + text + sizeof DRAFT_SUFFIX);
    if (!made)
        return NULL;
    char *end = (char *)(made + 1);
    made->path = keep(&end, path, "");
    made->draft_path = keep(&end, path, DRAFT_SUFFIX);
    made->header = keep(&end, header, "");
    made->written = keep(&end, written, "");
    made->not_written = keep(&end, not_written, "");
    made->reports_sigterm = reports_sigterm;
    return made;
}

/* Puts the outermost frames, and at most `most` of them. */
static void put_recorded_frames(Json *out, const Stack *stack, int most)
{
    for (int i = 0; stack && i < stack->depth && i < most; i++) {
        const Frame *frame = stack->frames[stack->depth - 1 - i];
        json_item(out, "{\"filename\": ");
        json_string(out, frame->filename);
        json_number(out, ", \"lineno\": ", frame->line);
        json_raw(out, ", \"function\": ");
        json_string(out, frame->function);
        json_raw(out, "}");
    }
}

static void put_launch(Json *out, const Entry *launch)
{
    json_item(out, "{\"name\": ");
    json_string(out, launch->name ?: "");
    json_raw(out, ", \"stack\": [");
    put_recorded_frames(out, launch->backward[0], STACK_MAX_DEPTH);
    put_recorded_frames(out, launch->stack, STACK_MAX_DEPTH);
    if (launch->strays[0].argument)
        json_raw(out, "], \"strays\": [");
    for (int i = 0; i < MOST_STRAYS && launch->strays[i].argument; i++) {
        json_item(out, "");
        json_number(out, "{\"argument\": ", launch->strays[i].argument);
        json_number(out, ", \"on\": ", launch->strays[i].device);
        json_raw(out, "}");
    }
    json_raw(out, "]}");
}

static void put_suspects(Json *out, const Evidence *evidence)
{
    json_raw(out, ", \"certainty\": ");
    json_string(out, certainty_name(evidence->certainty));
    json_raw(out, ", \"launches\": [");
    /* If the faulting launch may have left the ring, those that remain would mislead. */
    int count = evidence->overwritten ? 0 : Py_MIN(evidence->suspects.count, MOST_SUSPECTS);
    for (int i = 0; i < count; i++)
        put_launch(out, evidence->suspects.items[i]);
    json_raw(out, "]");
}

typedef struct {
    const Stack *outer, *inner; /* a forward line has only the first */
    int forward_depth;
} Source;

typedef struct {
    Source written[MOST_SOURCES];
    int count;
    bool is_partial;
} Sources;

/* Returns whether it is new, and there is room for it. */
static bool add_source(Sources *sources, Source source)
{
    for (const Source *old = sources->written; old < sources->written + sources->count; old++) {
        if (old->outer == source.outer && old->inner == source.inner &&
            old->forward_depth == source.forward_depth)
            return false;
    }
    if (sources->count == MOST_SOURCES) {
        sources->is_partial = true;
        return false;
    }
    sources->written[sources->count++] = source;
    return true;
}

static void put_forward_line(Json *out, Sources *sources, const Entry *launch)
{
    int depth = entry_forward_depth(launch);
    if (!depth || !add_source(sources, (Source){launch->forward, NULL, depth}))
        return;
    json_item(out, "{\"name\": ");
    json_string(out, launch->name ?: "");
    json_raw(out, ", \"is_forward\": true, \"stack\": [");
    put_recorded_frames(out, launch->forward, depth);
    json_raw(out, "]}");
}

/* Puts each stack once: a graph's forward and capture lines, then the suspects' forward lines. */
static void put_sources(Json *out, const Attribution *attribution)
{
    const GraphWindow *window = &attribution->graph_window;
    const Evidence *evidence = &attribution->evidence;
    Sources sources = {.is_partial = window->has_gaps && window->launch_count};
    json_raw(out, ", \"sources\": [");
    const EntryList *lists[] = {&window->suspects, &window->nearby};
    for (size_t list = 0; list < 2; list++) {
        for (int i = 0; i < lists[list]->count; i++) {
            const Entry *launch = lists[list]->items[i];
            put_forward_line(out, &sources, launch);
            if (add_source(&sources, (Source){launch->backward[0], launch->stack, 0}))
                put_launch(out, launch);
        }
    }
    for (int i = 0; i < evidence->suspects.count && !evidence->overwritten; i++)
        put_forward_line(out, &sources, evidence->suspects.items[i]);
    json_raw(out, sources.is_partial ? "], \"has_more_sources\": true" : "]");
}

static void put_unseen_libraries(Json *out)
{
    json_raw(out, ", \"unseen_libraries\": [");
    for (int i = 0; unseen_library(i); i++) {
        json_item(out, "");
        json_string(out, unseen_library(i));
    }
    json_raw(out, "]");
}

static void put_fault(Json *out, const GpuVerdict *gpu, bool may_read_ring)
{
    static Attribution attribution; /* too large for any stack */
    int device = __builtin_ctzll(gpu->dead);
    DeviceSet others = gpu->dead & ~device_bit(device);
    if (may_read_ring) {
        ring_peek(&attribution.log);
        attribution.dead = gpu->dead;
        attribution.with_failed_check = slots_devices_with_failed_checks();
        attribution.default_device = device;
        attribution.launches_block = launches_block();
        attribute_fault(&attribution);
        put_suspects(out, &attribution.evidence);
        put_sources(out, &attribution);
        put_unseen_libraries(out);
        device = attribution.device;
        others = attribution.other_devices;
    }
    json_number(out, ", \"device\": ", device);
    json_number(out, ", \"code\": ", gpu->codes[device]);
    json_raw(out, ", \"other_devices\": [");
    for (const char *separator = ""; others; others &= others - 1, separator = ", ")
        json_number(out, separator, __builtin_ctzll(others));
    json_raw(out, "]");
}

static void put_report(Json *out, const Task *task)
{
    static const char *const states[] = {"unknown", "alive", "dead"};
    const Facts *facts = task->facts;
    bool is_dead = facts->gpu.state == GPU_DEAD;
    bool is_crash = facts->signal != SIGTERM;
    json_raw(out, facts->prepared->header);
    json_number(out, ", \"time\": ", facts->time.tv_sec * 1000000LL + facts->time.tv_nsec / 1000);
    json_raw(out, "e-6, \"kind\": ");
    json_string(out, is_dead ? "fault" : is_crash ? "crash" : "terminated");
    json_number(out, ", \"signal\": ", facts->signal);
    json_raw(out, ", \"thread\": ");
    json_string(out, facts->thread);
    json_raw(out, ", \"gpu\": ");
    json_string(out, states[facts->gpu.state]);
    if (is_dead)
        put_fault(out, &facts->gpu, task->with_stacks);
    if (task->with_stacks) {
        json_raw(out, ", \"stack\": [");
        frames_put(out, is_crash);
        json_raw(out, "]");
    }
    json_raw(out, "}\n");
}

/* A failure shows when the file is opened. */
static void make_folders(const char *file)
{
    char folder[PATH_MAX];
    for (size_t i = 0; file[i] && i < sizeof folder; i++) {
        folder[i] = '\0';
        if (i && file[i] == '/')
            mkdir(folder, 0777);
        folder[i] = file[i];
    }
}

static int write_file(void *task_pointer)
{
    static Json out; /* too large for a signal stack */
    const Task *task = task_pointer;
    const PreparedReport *prepared = task->facts->prepared;
    make_folders(prepared->path);
    unlink(prepared->draft_path);
    int file = open(prepared->draft_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool is_whole = file >= 0;
    if (is_whole) {
        json_begin(&out, file);
        put_report(&out, task);
        is_whole = json_flush(&out);
        is_whole &= close(file) == 0;
    }
    is_whole = is_whole && rename(prepared->draft_path, prepared->path) == 0;
    if (!is_whole)
        unlink(prepared->draft_path);
    const char *notice = is_whole ? prepared->written : prepared->not_written;
    (void)!write(STDERR_FILENO, notice, strlen(notice));
    return is_whole ? WRITTEN : REFUSED;
}

static void give_up(int Py_UNUSED(number))
{
    _exit(CRASHED); /* on older kernels, a core dump would kill all who share the memory */
}

static int run_writer(void *task)
{
    struct sigaction on_crash = {.sa_handler = give_up};
    sigset_t blocked;
    sigfillset(&blocked);
    sigdelset(&blocked, SIGSEGV);
    sigdelset(&blocked, SIGBUS);
    if (sigaction(SIGSEGV, &on_crash, NULL) < 0 || sigaction(SIGBUS, &on_crash, NULL) < 0 ||
        sigprocmask(SIG_SETMASK, &blocked, NULL) < 0)
        return CRASHED;
    return write_file(task);
}

static Outcome delegate(Task *task)
{
    static _Alignas(16) char stack[STACK_BYTES];
    /* With no exit signal, the program's own wait() and SIGCHLD handler never meet it. */
    pid_t writer = clone(run_writer, stack + sizeof stack, CLONE_VM, task);
    if (writer < 0) /* out of processes: only what is safe to read is written, from here */
        return task->with_stacks ? CRASHED : (Outcome)write_file(task);
    int64_t deadline = system_now_ns() + (int64_t)WRITE_MS * NS_PER_MS;
    while (system_now_ns() < deadline) {
        int status = 0;
        if (waitpid(writer, &status, WNOHANG | __WALL) == writer)
            return WIFEXITED(status) ? (Outcome)WEXITSTATUS(status) : CRASHED;
        system_sleep_ns(NS_PER_MS);
    }
    kill(writer, SIGKILL);
    return STUCK;
}

void write_in_other_process(const Facts *facts)
{
    if (delegate(&(Task){facts, true}) == CRASHED)
        delegate(&(Task){facts, false});
}
