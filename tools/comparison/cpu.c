/* The processor's two ceilings, for cpu.py, which builds this with -march=native. */
#include <stdint.h>

#if defined(__AVX512F__)
enum { VECTOR_BYTES = 64 };
#elif defined(__AVX__)
enum { VECTOR_BYTES = 32 };
#else
enum { VECTOR_BYTES = 16 };
#endif

typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint64_t words __attribute__((vector_size(VECTOR_BYTES)));

/* Results are stored here, so that the compiler cannot drop the work. */
static _Thread_local volatile words kept;

/* Multiplies and adds in registers on every thread. Returns the number of operations. */
double multiply_add(int threads, int64_t turns)
{
    enum { CHAINS = 14 };
#pragma omp parallel num_threads(threads)
    {
        const floats half = 0.5F - (floats){0};
        floats sums[CHAINS];
        for (int i = 0; i < CHAINS; i++)
            sums[i] = half + (float)(threads + i);
        for (int64_t turn = 0; turn < turns; turn++)
            for (int i = 0; i < CHAINS; i++)
                sums[i] = sums[i] * half + half;
        for (int i = 0; i < CHAINS; i++)
            kept = (words)sums[i];
    }
    return (double)threads * (double)turns * CHAINS * 2 * VECTOR_BYTES / sizeof(float);
}

/* Reads whole megabytes of aligned memory, in several streams on each thread. */
void read_memory(int threads, const words *memory, int64_t megabytes)
{
    enum { STREAMS = 8, LENGTH = (1 << 20) / STREAMS / VECTOR_BYTES };
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (int64_t block = 0; block < megabytes; block++) {
        words bits = {0};
        for (int i = 0; i < LENGTH; i++)
            for (int stream = 0; stream < STREAMS; stream++)
                bits ^= memory[(block * STREAMS + stream) * LENGTH + i];
        kept = bits;
    }
}
