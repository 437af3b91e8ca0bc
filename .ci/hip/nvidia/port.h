/* HIP's host half with NVIDIA's device half. */
#ifndef MOE_HIP_NVIDIA_PORT_H
#define MOE_HIP_NVIDIA_PORT_H

#include "backends/cuda/intrinsics.h"
#include "backends/hip/runtime.h"

#endif
