/* Usage: mpi_scale_rank FILE
 * A rank of `compare scale`. It does what crates/cli/examples/scale_rank.rs does. */
#include <errno.h>
#include <fcntl.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/file.h>
#include <unistd.h>

static void fail(const char *cause) {
    fprintf(stderr, "mpi_scale_rank: %s\n", cause);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char **argv) {
    int rank, ranks;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 2) fail("usage: mpi_scale_rank FILE");
    uint64_t sum = rank + 1;
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    if (sum != (uint64_t)ranks * (ranks + 1) / 2) fail("the sum is wrong");

    int file = open(argv[1], O_WRONLY | O_APPEND);
    if (file < 0 || write(file, ".", 1) != 1) fail("cannot write the file");
    while (flock(file, LOCK_SH) != 0)
        if (errno != EINTR) fail("cannot lock the file");
    return MPI_Finalize();
}
