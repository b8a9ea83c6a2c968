/* Times MPI_Allreduce (f32 sum, in place) at each byte size given as an argument.
 * Prints one JSON line per size: the median of 7 batches, each the slowest rank's mean. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { BATCHES = 7 };

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static void fill(float *data, long count, float value) {
    for (long i = 0; i < count; i++) data[i] = value;
}

static void all_reduce(float *data, long count) {
    MPI_Allreduce(MPI_IN_PLACE, data, (int)count, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
}

int main(int argc, char **argv) {
    int rank, world;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world);
    for (int arg = 1; arg < argc; arg++) {
        long bytes = atol(argv[arg]), count = bytes / 4;
        long iterations = (32L << 20) / bytes;
        iterations = iterations < 1 ? 1 : iterations > 1000 ? 1000 : iterations;
        float *data = malloc(bytes);
        fill(data, count, rank + 1);
        all_reduce(data, count);
        for (long i = 0; i < count; i++)
            if (data[i] != world * (world + 1) / 2) MPI_Abort(MPI_COMM_WORLD, 1);

        double seconds[BATCHES];
        for (int batch = 0; batch < BATCHES; batch++) {
            fill(data, count, 0); /* Each result is the next input, and zeros never overflow. */
            MPI_Barrier(MPI_COMM_WORLD);
            double start = MPI_Wtime();
            for (long i = 0; i < iterations; i++) all_reduce(data, count);
            seconds[batch] = (MPI_Wtime() - start) / iterations;
        }
        MPI_Allreduce(MPI_IN_PLACE, seconds, BATCHES, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
        qsort(seconds, BATCHES, sizeof *seconds, ascending);
        if (rank == 0) printf("{\"bytes\": %ld, \"time_us\": %.3f}\n", bytes, seconds[BATCHES / 2] * 1e6);
        free(data);
    }
    return MPI_Finalize();
}
