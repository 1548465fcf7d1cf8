// Times an MPI collective of f32s by the method of `roundel bench`: rewrite the input, wait at a
// barrier, time one call, take the slowest rank, report the median. Prints a JSON object a size.
//
// Usage: collective NAME [late=MICROSECONDS] BYTES:CALLS...
// With late=, the last rank computes for that long first, and a call counts from its arrival.

#include <mpi.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// The data repeats after PERIOD elements. The last untimed call has its whole result checked, and
// the others their last element.
enum { PERIOD = 1021, UNTIMED_CALLS = 3, ALIGNMENT = 128 };

static int rank, ranks, late_us;

// `count` is the length of the larger buffer, and `block` each rank's part of that.
struct buffers {
  float *input, *output;
  int count, block;
};

static float input_at(int source, long position) {
  return (float)((position % PERIOD * 37 + 11) * (source + 1) % 4001 - 2000);
}

static float sum_at(long position) {
  float sum = 0;
  for (int source = 0; source < ranks; source++) sum += input_at(source, position);
  return sum;
}

// Each collective has its call, and what element `at` of its result must be when every input starts
// at position `phase` of its pattern.

static void all_reduce(struct buffers b) {
  MPI_Allreduce(MPI_IN_PLACE, b.input, b.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
static void started_all_reduce(struct buffers b) {
  MPI_Request request;
  MPI_Iallreduce(MPI_IN_PLACE, b.input, b.count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD, &request);
  MPI_Wait(&request, MPI_STATUS_IGNORE);
}
static float all_reduced(struct buffers b, long phase, int at) { return sum_at(phase + at); }

static void all_gather(struct buffers b) {
  MPI_Allgather(b.input, b.block, MPI_FLOAT, b.output, b.block, MPI_FLOAT, MPI_COMM_WORLD);
}
static float gathered(struct buffers b, long phase, int at) {
  return input_at(at / b.block, phase + at % b.block);
}

static void reduce_scatter(struct buffers b) {
  MPI_Reduce_scatter_block(b.input, b.output, b.block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}
static float scattered(struct buffers b, long phase, int at) {
  return sum_at(phase + rank * b.block + at);
}

static void broadcast(struct buffers b) { MPI_Bcast(b.input, b.count, MPI_FLOAT, 0, MPI_COMM_WORLD); }
static float from_root(struct buffers b, long phase, int at) { return input_at(0, phase + at); }

static void all_to_all(struct buffers b) {
  MPI_Alltoall(b.input, b.block, MPI_FLOAT, b.output, b.block, MPI_FLOAT, MPI_COMM_WORLD);
}
static float exchanged(struct buffers b, long phase, int at) {
  return input_at(at / b.block, phase + rank * b.block + at % b.block);
}

// Round a ring, the even ranks sending first.
static void send_receive(struct buffers b) {
  int next = (rank + 1) % ranks, before = (rank + ranks - 1) % ranks;
  if (rank % 2 == 0) MPI_Send(b.input, b.count, MPI_FLOAT, next, 0, MPI_COMM_WORLD);
  MPI_Recv(b.output, b.count, MPI_FLOAT, before, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (rank % 2 != 0) MPI_Send(b.input, b.count, MPI_FLOAT, next, 0, MPI_COMM_WORLD);
}
static float passed_on(struct buffers b, long phase, int at) {
  return input_at((rank + ranks - 1) % ranks, phase + at);
}

enum extent { WHOLE, BLOCK, IN_PLACE };

struct collective {
  const char *name;  // As `roundel bench` spells it.
  void (*call)(struct buffers);
  float (*result_at)(struct buffers, long phase, int at);
  enum extent input, output;
};

static const struct collective COLLECTIVES[] = {
    {"all-reduce", all_reduce, all_reduced, WHOLE, IN_PLACE},
    {"started-all-reduce", started_all_reduce, all_reduced, WHOLE, IN_PLACE},
    {"all-gather", all_gather, gathered, BLOCK, WHOLE},
    {"reduce-scatter", reduce_scatter, scattered, WHOLE, BLOCK},
    {"broadcast", broadcast, from_root, WHOLE, IN_PLACE},
    {"all-to-all", all_to_all, exchanged, WHOLE, WHOLE},
    {"send-receive", send_receive, passed_on, WHOLE, WHOLE},
};

static _Noreturn void fail(const char *what, const char *subject) {
  fprintf(stderr, "rank %d: %s %s\n", rank, what, subject);
  MPI_Abort(MPI_COMM_WORLD, 1);
  exit(1);
}

static void *allocate(size_t bytes) {
  void *memory = aligned_alloc(ALIGNMENT, (bytes / ALIGNMENT + 1) * ALIGNMENT);
  if (!memory) fail("out of", "memory");
  return memory;
}

static int ascending(const void *left, const void *right) {
  long a = *(const long *)left, b = *(const long *)right;
  return (a > b) - (a < b);
}

// The clock of `roundel bench`. What MPI_Wtime reads, and how finely, depends on the library.
static long nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000000000L + now.tv_nsec;
}

static double median_nanoseconds(const struct collective *collective, int count, int calls) {
  // Two periods, since every call starts one element further on.
  static float pattern[2 * PERIOD];
  for (int at = 0; at < 2 * PERIOD; at++) pattern[at] = input_at(rank, at);
  struct buffers b = {.count = count, .block = count / ranks};
  int inputs = collective->input == BLOCK ? b.block : count;
  int outputs = collective->output == BLOCK ? b.block : count;
  bool in_place = collective->output == IN_PLACE;
  b.input = allocate(inputs * sizeof(float));
  b.output = in_place ? b.input : allocate(outputs * sizeof(float));
  long *starts = allocate(calls * sizeof *starts), *times = allocate(calls * sizeof *times);
  for (int call = -UNTIMED_CALLS; call < calls; call++) {
    int phase = (call + UNTIMED_CALLS) % PERIOD;
    for (long at = 0; at < inputs; at += PERIOD) {
      long length = inputs - at < PERIOD ? inputs - at : PERIOD;
      memcpy(b.input + at, pattern + phase, length * sizeof(float));
    }
    MPI_Barrier(MPI_COMM_WORLD);
    if (late_us && rank == ranks - 1)
      for (long until = nanoseconds() + 1000L * late_us; nanoseconds() < until;) continue;
    long start = nanoseconds();
    collective->call(b);
    long end = nanoseconds(), origin = late_us ? 0 : start;
    if (call >= 0) starts[call] = start - origin, times[call] = end - origin;
    for (int at = call == -1 ? 0 : outputs - 1; at < outputs; at++)
      if (b.output[at] != collective->result_at(b, phase, at))
        fail("wrong result of", collective->name);
  }
  MPI_Allreduce(MPI_IN_PLACE, starts, calls, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
  MPI_Allreduce(MPI_IN_PLACE, times, calls, MPI_LONG, MPI_MAX, MPI_COMM_WORLD);
  for (int call = 0; call < calls; call++) times[call] -= starts[call];
  qsort(times, calls, sizeof *times, ascending);
  double median = times[calls / 2];
  if (!in_place) free(b.output);
  free(b.input);
  free(starts);
  free(times);
  return median;
}

static const struct collective *find(const char *name) {
  for (size_t index = 0; index < sizeof COLLECTIVES / sizeof *COLLECTIVES; index++)
    if (strcmp(COLLECTIVES[index].name, name) == 0) return &COLLECTIVES[index];
  fail("no such collective:", name);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  if (argc < 3) fail("usage:", "collective NAME [late=MICROSECONDS] BYTES:CALLS...");
  const struct collective *collective = find(argv[1]);
  for (int index = 2 + (sscanf(argv[2], "late=%d", &late_us) == 1); index < argc; index++) {
    long bytes;
    int calls;
    if (sscanf(argv[index], "%ld:%d", &bytes, &calls) != 2 || bytes < 4 || bytes >> 33 || calls < 1)
      fail("expected BYTES:CALLS, from 4 bytes to under 8 GiB, found", argv[index]);
    double median = median_nanoseconds(collective, (int)(bytes / sizeof(float)), calls);
    if (rank == 0)
      printf("{\"bytes\": %ld, \"calls\": %d, \"ranks\": %d, \"median_us\": %.3f}\n", bytes, calls,
             ranks, median / 1e3);
  }
  return MPI_Finalize();
}
