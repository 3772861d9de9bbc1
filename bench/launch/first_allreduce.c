/* A minimal job: each task prints the monotonic time at which its one allreduce completed. Built
 * for Shoal, and with WITH_MPI for each MPI library. */
#include <stdio.h>
#include <time.h>

#ifdef WITH_MPI
#include <mpi.h>
#else
#include <shoal/shoal.h>
#endif

static void print_result(float sum)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    printf(" sum %.0f\n done %lld.%09ld\n", sum, (long long)now.tv_sec, now.tv_nsec);
}

int main(void)
{
    float sum = 1;
#ifdef WITH_MPI
    MPI_Init(nullptr, nullptr);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    print_result(sum);
    MPI_Finalize();
#else
    shoal_group *group;
    shoal_error error;
    if (shoal_group_open(nullptr, &group, &error) != SHOAL_OK ||
        shoal_allreduce(group, &sum, &sum, 1, SHOAL_FLOAT32, SHOAL_SUM, nullptr, &error) !=
            SHOAL_OK) {
        fprintf(stderr, "%s\n", error.message);
        return 1;
    }
    print_result(sum);
    shoal_group_close(group);
#endif
    return 0;
}
