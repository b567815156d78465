#include "attribution.h"
#include "unseen.h"

const char *certainty_name(Certainty certainty)
{
    static const char *const names[] = {"unknown", "window", "likely", "exact"};
    return names[certainty];
}

static void append(EntryList *list, const Entry *entry)
{
    list->items[list->count++] = entry;
}

static bool is_on(const Entry *entry, int device)
{
    return entry->markers->device->ordinal == device;
}

bool launches_block(void)
{
    const char *value = getenv("CUDA_LAUNCH_BLOCKING"); /* NOLINT(concurrency-mt-unsafe) */
    return value && strcmp(value, "1") == 0;
}

/* Goes back over the calls that met the fault. Returns the one proven to have caused it, if any. */
static const Entry *find_first_refused(const Log *log, int device, Evidence *evidence)
{
    const Entry *proven = NULL;
    for (int i = log->count - 1; i >= 0; i--) {
        const Entry *entry = &log->entries[i];
        if (!is_on(entry, device))
            continue;
        if (!(entry->flags & LAUNCH_MET_FAULT))
            break;
        evidence->first_refused = entry;
        proven = entry->flags & LAUNCH_PROVEN ? entry : proven;
    }
    return proven;
}

static bool reached_the_gpu(const Entry *entry, const Entry *blocked)
{
    return entry->number && (!entry_was_refused(entry) || entry == blocked);
}

/* Lists one stream's launches by number. Only those that raced are out of order in the log. */
static void list_stream(const Log *log, const StreamMarkers *markers, const Entry *blocked,
                        EntryList *launches)
{
    launches->count = 0;
    for (const Entry *entry = log->entries; entry < log->entries + log->count; entry++) {
        if (entry->markers != markers || !reached_the_gpu(entry, blocked))
            continue;
        int place = launches->count++;
        for (; place > 0 && launches->items[place - 1]->number > entry->number; place--)
            launches->items[place] = launches->items[place - 1];
        launches->items[place] = entry;
    }
}

static bool raced(const EntryList *launches, int place)
{
    return place >= 0 && place < launches->count && launches->items[place]->flags & LAUNCH_RACED;
}

static bool never_started(const Entry *entry, u64 progress)
{
    return entry->flags & LAUNCH_START_MARKED && progress == 2 * entry->number - 2;
}

static bool is_known_to_have_started(const Entry *entry)
{
    return entry->flags & LAUNCH_START_MARKED &&
           markers_progress(entry->markers) == 2 * entry->number - 1;
}

/* Adds one stream's suspects: as a rule, the first launch whose closing marker never landed. */
static void weigh_stream(const EntryList *launches, Evidence *evidence)
{
    const StreamMarkers *markers = launches->items[0]->markers;
    u64 progress = markers_progress(markers);
    int finished = 0;
    while (finished < launches->count && 2 * launches->items[finished]->number <= progress)
        finished++;

    int first = finished;
    int end = Py_MIN(finished + 1, launches->count);
    if (markers->way == MARK_NOT_AT_ALL) {
        evidence->unmarked |= finished < launches->count;
        end = launches->count;
    } else if (raced(launches, first - 1) || raced(launches, first) || raced(launches, end)) {
        /* Launches that overlapped on the host may have entered the stream in any order. */
        for (first = Py_MAX(first - 1, 0); first > 0 && raced(launches, first);)
            first--;
        while (raced(launches, end))
            end++;
    } else if (first < end && never_started(launches->items[first], progress)) {
        end = first;
    }
    evidence->overwritten |=
        !finished && first < end && launches->items[0]->number > progress / 2 + 1;

    for (int i = first; i < end; i++)
        append(&evidence->suspects, launches->items[i]);
    for (int i = first - 1; i >= Py_MAX(first - OVERSHOOT, 0); i--)
        append(first < end ? &evidence->earlier : &evidence->elsewhere, launches->items[i]);
}

/* Weighs each stream, the last used first. Returns whether any has a launch in the log. */
static bool weigh_streams(Attribution *attribution, int device, Evidence *evidence)
{
    const Log *log = &attribution->log;
    const Entry *blocked = attribution->launches_block ? evidence->first_refused : NULL;
    bool is_in_log[MARKER_SLOTS] = {0};
    bool is_weighed[MARKER_SLOTS] = {0};
    bool has_launches = false;
    for (int i = log->count - 1; i >= 0; i--) {
        const Entry *entry = &log->entries[i];
        int stream = markers_index(entry->markers);
        is_in_log[stream] = true;
        if (is_on(entry, device) && !is_weighed[stream] && reached_the_gpu(entry, blocked)) {
            is_weighed[stream] = has_launches = true;
            list_stream(log, entry->markers, blocked, &attribution->stream);
            weigh_stream(&attribution->stream, evidence);
        }
    }
    /* A refused call takes a number too, so only a stream that has left the ring is judged so. */
    for (int stream = 0; stream < markers_count(); stream++) {
        const StreamMarkers *markers = markers_at(stream);
        evidence->overwritten |= markers->device->ordinal == device && !is_in_log[stream] &&
                                 markers_progress(markers) < 2 * markers->launched;
    }
    return has_launches;
}

/* With no suspects, the newest of the finished launches are the ones to show. */
static void promote_finished(Evidence *evidence)
{
    EntryList *rest = &evidence->elsewhere;
    int count = rest->count;
    rest->count = 0;
    for (int i = 0; i < count; i++)
        append(i < OVERSHOOT ? &evidence->earlier : rest, rest->items[i]);
}

static void gather(Attribution *attribution, int device, Evidence *evidence)
{
    evidence->suspects.count = evidence->earlier.count = evidence->elsewhere.count = 0;
    evidence->first_refused = NULL;
    evidence->unmarked = evidence->overwritten = false;

    const Entry *proven = find_first_refused(&attribution->log, device, evidence);
    if (proven) {
        append(&evidence->suspects, proven);
        evidence->certainty = CERTAINTY_EXACT;
    } else {
        bool has_launches = weigh_streams(attribution, device, evidence);
        evidence->certainty = has_launches ? CERTAINTY_LIKELY : CERTAINTY_UNKNOWN;
    }
    if (!evidence->suspects.count)
        promote_finished(evidence);
    /* A launch has two possible lines if several threads were in backward() at once. */
    bool has_one_line = evidence->suspects.count == 1 && !evidence->suspects.items[0]->backward[1];
    if (evidence->certainty && (!has_one_line || evidence->unmarked || evidence->overwritten))
        evidence->certainty = CERTAINTY_WINDOW;
}

/* Signs that a fault came from a GPU. Each outweighs all the smaller ones together. */
enum { SIGN_FAILED_CHECK = 1, SIGN_UNFINISHED = 2, SIGN_PROVEN = 4 };

static bool is_unfinished(const Evidence *evidence)
{
    return evidence->suspects.count || evidence->overwritten;
}

static int signs_of(const Attribution *attribution, int device, const Evidence *evidence)
{
    return (evidence->certainty == CERTAINTY_EXACT ? SIGN_PROVEN : 0) |
           (is_unfinished(evidence) || graph_is_running_on(device) ? SIGN_UNFINISHED : 0) |
           (attribution->with_failed_check & device_bit(device) ? SIGN_FAILED_CHECK : 0);
}

/* Decides between equal signs, the higher first: the oldest suspect, or else the newest launch. */
static long tie_break(const Attribution *attribution, int device, const Evidence *evidence)
{
    const Log *log = &attribution->log;
    long best = device == attribution->default_device;
    for (int i = 0; i < evidence->suspects.count; i++)
        best = Py_MAX(best, 2 * RING_SIZE + 2 - (evidence->suspects.items[i] - log->entries));
    for (int i = 0; i < log->count; i++) {
        if (log->entries[i].flags & LAUNCH_ACCEPTED && is_on(&log->entries[i], device))
            best = Py_MAX(best, i + 2);
    }
    return best;
}

static void choose_device(Attribution *attribution)
{
    DeviceSet with_signs = 0;
    int best_signs = -1;
    long best_tie_break = 0;
    for (DeviceSet rest = attribution->dead; rest; rest &= rest - 1) {
        int device = __builtin_ctzll(rest);
        gather(attribution, device, &attribution->trial);
        int signs = signs_of(attribution, device, &attribution->trial);
        long tie = tie_break(attribution, device, &attribution->trial);
        if (signs > best_signs || (signs == best_signs && tie > best_tie_break)) {
            attribution->device = device;
            best_signs = signs;
            best_tie_break = tie;
        }
        with_signs |= signs ? device_bit(device) : 0;
    }
    DeviceSet others = (with_signs ?: attribution->dead) & ~device_bit(attribution->device);
    attribution->other_devices = best_signs & SIGN_PROVEN ? 0 : others;
}

void attribute_fault(Attribution *attribution)
{
    Evidence *evidence = &attribution->evidence;
    const Evidence *other = &attribution->trial;
    choose_device(attribution);
    gather(attribution, attribution->device, evidence);
    for (DeviceSet rest = attribution->dead & ~device_bit(attribution->device); rest;
         rest &= rest - 1) {
        int device = __builtin_ctzll(rest);
        gather(attribution, device, &attribution->trial);
        evidence->first_refused = evidence->first_refused ?: other->first_refused;
        if (attribution->other_devices & device_bit(device) && is_unfinished(other)) {
            evidence->certainty = CERTAINTY_WINDOW;
            for (int i = 0; i < other->suspects.count; i++)
                append(&evidence->suspects, other->suspects.items[i]);
        }
    }
    GraphWindow *window = &attribution->graph_window;
    graph_window_find(window, &evidence->suspects, attribution->dead,
                      evidence->certainty == CERTAINTY_EXACT);
    /* An unseen launch that faults leaves the next recorded one unfinished, but not started. */
    attribution->has_unseen_library = unseen_library(0) != NULL;
    if (window->has_unseen_replay ||
        (attribution->has_unseen_library && evidence->certainty == CERTAINTY_LIKELY &&
         !is_known_to_have_started(evidence->suspects.items[0])))
        evidence->certainty = CERTAINTY_WINDOW;
}
