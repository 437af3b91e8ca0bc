/* A card that computes nothing. The linker puts it in the place of the CUDA runtime's calls, so the
 * driver's host code can run where there is no card. */
#ifndef MOE_TESTS_CUDA_PRETEND_CARD_H
#define MOE_TESTS_CUDA_PRETEND_CARD_H

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#include <cuda_runtime.h>

#define EXPECT(condition)                                                                          \
    ((condition) || (printf("FAIL at %s:%d: %s\n", __FILE__, __LINE__, #condition), exit(1), false))

struct Launch {
    const void *kernel;
    cudaStream_t stream;
    int blocks, cluster;
    bool overlaps;
};

struct Card {
    int architecture, multiprocessors;
    bool gives_noise = false; /* what is downloaded differs from what was uploaded */
    bool has_pool = true;

    int launches = 0, objects = 0; /* allocations and streams */
    Launch last = {};
    cudaStreamCaptureMode mode = cudaStreamCaptureModeGlobal;
};

extern Card card;

/* An address that the host cannot read. */
inline void *on_card(int number)
{
    return reinterpret_cast<void *>(uintptr_t(number) << 40);
}

#endif
