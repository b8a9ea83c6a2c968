/* Usage: mpi_bench COLLECTIVE BYTES...
 * Times a collective of f32 as `allfold bench` does, with the same sizes, batches and buffers.
 * Prints one JSON line a size: the median of 7 batches, each the slowest rank's mean. */
#include <limits.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BATCHES = 7, BATCH_BYTES = 32 << 20, MAX_ITERATIONS = 1000, WARM_UP_BYTES = 1 << 20 };

typedef enum { ALL_REDUCE, BROADCAST, REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL, COLLECTIVES } Collective;
static const char *const NAMES[] = {"all-reduce", "broadcast", "reduce-scatter", "all-gather", "all-to-all"};

static int rank, ranks;

typedef struct {
    Collective collective;
    int block; /* The whole array, for a call that is in place. */
    float *input, *output;
} Call;

static void fail(const char *cause) {
    fprintf(stderr, "mpi_bench: %s\n", cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void run(const Call *call) {
    float *input = call->input, *output = call->output;
    int block = call->block;
    MPI_Comm world = MPI_COMM_WORLD;
    switch (call->collective) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, output, block, MPI_FLOAT, MPI_SUM, world); break;
    case BROADCAST: MPI_Bcast(output, block, MPI_FLOAT, 0, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, world); break;
    default: MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, world);
    }
}

static float share(int owner, long position) { return owner + 1 + position % 251; }

static float sum_of_shares(long position) { return ranks * (ranks + 1) / 2 + ranks * (position % 251); }

static float expected(const Call *call, long position) {
    long block = call->block;
    switch (call->collective) {
    case ALL_REDUCE: return sum_of_shares(position);
    case BROADCAST: return share(0, position);
    case REDUCE_SCATTER: return sum_of_shares(rank * block + position);
    case ALL_GATHER: return share(position / block, position % block);
    default: return share(position / block, rank * block + position % block);
    }
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void measure(Collective collective, long bytes) {
    int in_place = collective == ALL_REDUCE || collective == BROADCAST;
    long blocks = in_place ? 1 : ranks, block = bytes / (long)sizeof(float) / blocks, total = block * blocks;
    if (block < 1 || block > INT_MAX) fail("a size must give each block 1 to 2^31 - 1 elements");
    long inputs = collective == ALL_GATHER ? block : total;
    long outputs = collective == REDUCE_SCATTER ? block : total;
    float *output = calloc(outputs, sizeof(float));
    float *input = in_place ? output : calloc(inputs, sizeof(float));
    if (!input || !output) fail("out of memory");
    Call call = {collective, (int)block, input, output};

    for (long i = 0; i < inputs; i++) input[i] = share(rank, i);
    run(&call);
    for (long i = 0; i < outputs; i++)
        if (output[i] != expected(&call, i)) fail("a result is wrong");

    bytes = total * sizeof(float);
    long iterations = BATCH_BYTES / bytes;
    iterations = iterations < 1 ? 1 : iterations > MAX_ITERATIONS ? MAX_ITERATIONS : iterations;
    double seconds[BATCHES];
    for (int batch = 0; batch < BATCHES; batch++) {
        /* Each result is the next input, and zeros never overflow. */
        if (collective == ALL_REDUCE) memset(output, 0, bytes);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (long i = 0; i < iterations; i++) run(&call);
        seconds[batch] = (MPI_Wtime() - start) / iterations;
    }
    MPI_Allreduce(MPI_IN_PLACE, seconds, BATCHES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    qsort(seconds, BATCHES, sizeof *seconds, ascending);
    if (rank == 0) printf("{\"bytes\": %ld, \"time_us\": %.4f}\n", bytes, seconds[BATCHES / 2] * 1e6);
    if (!in_place) free(input);
    free(output);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    Collective collective = 0;
    while (argc > 1 && collective < COLLECTIVES && strcmp(argv[1], NAMES[collective]) != 0) collective++;
    if (argc < 3 || collective == COLLECTIVES) fail("usage: mpi_bench COLLECTIVE BYTES...");
    static unsigned char warm_up[WARM_UP_BYTES];
    MPI_Allreduce(MPI_IN_PLACE, warm_up, WARM_UP_BYTES, MPI_UNSIGNED_CHAR, MPI_MAX, MPI_COMM_WORLD);
    for (int arg = 2; arg < argc; arg++) measure(collective, atol(argv[arg]));
    return MPI_Finalize();
}
