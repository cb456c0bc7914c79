/* Reads and writes files as a script says, so that tests/jobs/test_array_files.py can compare them with h5py's.
 *
 *     array_files OPTIONS SCRIPT
 *
 * Most commands are named after a function, and are followed by its arguments. "-" is an empty string. The others:
 *
 *     array TYPE SIZE DIMENSIONS (PARTS BOUND... GHOSTS)... DATA
 *         Makes the array that the next commands use, in random memory and strides, from a file of row-major elements.
 *     refused WORD   The next command that can fail on all ranks must do so, with this word in its message.
 *
 * `read` scrambles the array, reads it, and compares it with DATA. */

#include "check.h"

enum { MOST_AXES = 6, MOST_ARRAYS = 64 };

typedef struct {
    rankweave_array handle;
    int kind;
    size_t bytes;
    char* memory;
    char* expected;  /* All of `memory`, with its gaps and ghost cells. */
    char* scrambled; /* The same, but for the elements. */
} Array;

static FILE* script;
static uint64_t state;
static Array arrays[MOST_ARRAYS];
static int array_count;

static const char* word(void) {
    static char words[64][512];
    static int turn;
    char* next = words[turn++ % 64];
    if (fscanf(script, "%511s", next) != 1 || !strcmp(next, "-")) *next = 0;
    return next;
}

static int64_t number(void) { return atoll(word()); }

static int numbers(int64_t* list) {
    const int count = (int)number();
    for (int i = 0; i < count; i++) list[i] = number();
    return count;
}

static char* load(const char* path, size_t bytes) {
    FILE* file = fopen(path, "rb");
    char* data = malloc(bytes + 1);
    HOLDS(file && fread(data, 1, bytes, file) == bytes && fclose(file) == 0);
    return data;
}

static Array make_array(void) {
    const int type = (int)number(), bytes = (int)number(), axes = (int)number();
    int grid[MOST_AXES];
    int64_t bounds[MOST_AXES][MOST_RANKS + 1], ghosts[MOST_AXES], first[MOST_AXES], own[MOST_AXES], count = 1, total = 1;
    for (int axis = 0; axis < axes; axis++) {
        grid[axis] = numbers(bounds[axis]) - 1;
        ghosts[axis] = number();
        total *= bounds[axis][grid[axis]];
    }
    char* whole = load(word(), total * bytes);

    rankweave_section piece = {.dimensions = axes};
    for (int axis = axes - 1, rest = rank; axis >= 0; rest /= grid[axis--]) {
        first[axis] = bounds[axis][rest % grid[axis]];
        own[axis] = bounds[axis][rest % grid[axis] + 1] - first[axis];
        piece.shape[axis] = own[axis] + 2 * ghosts[axis];
        count *= own[axis];
    }
    int64_t reach = bytes, offset = 0;
    for (int turn = 0, fastest = below(&state, axes); turn < axes; turn++) {
        const int axis = (fastest + axes - turn) % axes;
        const int64_t stride = reach * (1 + (below(&state, 4) == 0));
        const int is_reversed = below(&state, 4) == 0 && piece.shape[axis] > 0;
        piece.strides[axis] = is_reversed ? -stride : stride;
        offset += is_reversed ? stride * (piece.shape[axis] - 1) : 0;
        reach = stride * (piece.shape[axis] + 1);
    }

    Array array = {.kind = below(&state, MEMORY_KINDS), .bytes = reach, .expected = malloc(reach), .scrambled = malloc(reach)};
    for (int64_t i = 0; i < reach; i++) array.expected[i] = array.scrambled[i] = (char)below(&state, 256);
    for (int64_t i = 0; i < count; i++) {
        int64_t rest = i, in_piece = offset, in_whole = 0, pitch = bytes;
        for (int axis = axes - 1; axis >= 0; pitch *= bounds[axis][grid[axis]], rest /= own[axis--]) {
            in_piece += (ghosts[axis] + rest % own[axis]) * piece.strides[axis];
            in_whole += (first[axis] + rest % own[axis]) * pitch;
        }
        memcpy(array.expected + in_piece, whole + in_whole, bytes);
    }
    free(whole);
    array.memory = holding(array.kind, array.expected, reach);
    piece.data = array.memory + offset;
    OK(rankweave_array_create(context, type, &piece, grid, ghosts, &array.handle));
    return array;
}

static void drop_arrays(void) {
    while (array_count > 0) {
        Array* array = &arrays[--array_count];
        OK(rankweave_array_destroy(array->handle));
        release(array->kind, array->memory);
        free(array->expected);
        free(array->scrambled);
    }
}

static int read_and_compare(Array* array) {
    const char *path = word(), *dataset = word(), *slice = word();
    copy(array->memory, array->scrambled, array->bytes);
    const int status = rankweave_read_array(context, path, dataset, slice, array->handle);
    copy(array->scrambled, array->memory, array->bytes);
    HOLDS(status != RANKWEAVE_OK || !memcmp(array->scrambled, array->expected, array->bytes));
    return status;
}

/* Does a command that extends the list of `file`. */
static int list(rankweave_file file, const char* command, rankweave_array array) {
    int64_t shape[MOST_AXES];
    if (!strcmp(command, "gzip")) return rankweave_file_gzip(file, (int)number());
    if (!strcmp(command, "chunks")) return rankweave_file_chunks(file, numbers(shape), shape);
    const char* name = word();
    if (!strcmp(command, "with_array")) return rankweave_file_with_array(file, name, array);
    if (!strcmp(command, "with_slice")) return rankweave_file_with_slice(file, name, word(), array);
    if (!strcmp(command, "append")) return rankweave_file_append(file, name, (int)number(), array);
    if (!strcmp(command, "stack")) return rankweave_file_stack(file, name, array);
    if (!strcmp(command, "with_integer")) return rankweave_file_with_integer(file, name, number());
    if (!strcmp(command, "stack_real")) return rankweave_file_stack_real(file, name, atof(word()));
    if (!strcmp(command, "with_zeros")) {
        const int type = (int)number();
        return rankweave_file_with_zeros(file, name, type, numbers(shape), shape);
    }
    const char* key = word();
    if (!strcmp(command, "text_attribute")) return rankweave_file_text_attribute(file, name, key, word());
    HOLDS(!strcmp(command, "integer_attribute"));
    return rankweave_file_integer_attribute(file, name, key, numbers(shape), shape);
}

int main(int argc, char** argv) {
    start(&argc, &argv);
    HOLDS((script = fopen(argv[2], "r")) != NULL);
    state = mix(rank);
    rankweave_file file = NULL;
    char refusal[512] = "";
    for (const char* command; *(command = word());) {
        snprintf(situation, sizeof situation, "at byte %ld of the script", ftell(script));
        Array* latest = &arrays[array_count > 0 ? array_count - 1 : 0];
        const int is_read = !strcmp(command, "read"), is_write = !strcmp(command, "write");
        if (!strcmp(command, "array")) {
            HOLDS(array_count < MOST_ARRAYS);
            arrays[array_count++] = make_array();
        } else if (!strcmp(command, "refused")) {
            strcpy(refusal, word());
        } else if (!strcmp(command, "begin")) {
            OK(rankweave_file_begin(context, word(), &file));
        } else if (is_read || is_write || !strcmp(command, "add")) {
            const int status = is_read ? read_and_compare(latest) : is_write ? rankweave_file_write(file) : rankweave_file_add(file);
            FAILS(status, !*refusal ? RANKWEAVE_OK : status == RANKWEAVE_IO ? status : RANKWEAVE_INVALID, refusal);
            *refusal = 0;
            drop_arrays();
        } else {
            OK(list(file, command, latest->handle));
        }
    }
    return finish();
}
