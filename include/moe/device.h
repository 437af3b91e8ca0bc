/* Errors, devices, their memory, and the context of a call. Part of moe.h. */
#ifndef MOE_DEVICE_H
#define MOE_DEVICE_H

#include "tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

#if defined(_WIN32)
#define MOE_API __declspec(dllexport)
#elif defined(__GNUC__)
#define MOE_API __attribute__((visibility("default")))
#else
#define MOE_API
#endif

/* ---- Status ---------------------------------------------------------------------------------- */

typedef int32_t moe_status;
enum {
    MOE_OK = 0,
    MOE_ERROR_INVALID = 1,     /* a bad argument, a short workspace included */
    MOE_ERROR_UNSUPPORTED = 2, /* valid, but this device cannot do it */
    MOE_ERROR_UNAVAILABLE = 3, /* no such backend or device here */
    MOE_ERROR_MEMORY = 4,      /* an allocation failed */
    MOE_ERROR_DEVICE = 5,      /* the device's runtime, or a transport, reported a failure */
    MOE_ERROR_PEER = 6         /* another rank disagrees, or its call was refused */
};

/* Why this thread's last failed call failed. Valid until its next call into the library. */
MOE_API const char *moe_error_get(void);

/* The version of the library that is running, as "major.minor.patch". */
MOE_API const char *moe_version_get(void);

/* ---- Devices --------------------------------------------------------------------------------- */

typedef struct moe_device moe_device;

typedef struct moe_backend_info {
    uint64_t size;
    int64_t devices;  /* opened as "name:0", "name:1" and so on */
    char name[32];    /* "cpu", "cuda", ... */
    char reason[512]; /* why there are no devices, if there are none */
} moe_backend_info;

typedef struct moe_device_info {
    uint64_t size;
    int64_t memory_bytes;
    uint64_t dtypes; /* bit d is set if the device computes in dtype d */
    int32_t index;   /* within its backend */
    int32_t is_gpu;
    int32_t compute_units; /* multiprocessors, or threads on a CPU */
    int32_t warp_width;    /* 0 where there are no warps */
    char backend[32];
    char name[128];
    char tiers[128]; /* the kernel tiers in use, best first, comma-separated */
} moe_device_info;

/* How much work is fused into the GEMMs. Less is slower: it is for testing drivers. */
typedef int32_t moe_fusion;
enum { MOE_FUSE_ALL = 0, MOE_FUSE_NO_EPILOGUE = 1, MOE_FUSE_NOTHING = 2 };

typedef struct moe_device_options {
    uint64_t size;
    const char *tier;     /* the best kernel tier to use; default: MOE_KERNELS, else the best */
    void *native_context; /* OpenCL: a cl_context to adopt; the index then counts its devices */
    moe_fusion fusion;
    int32_t reserved;
} moe_device_options;

/* The backends: the built-in names, then any other driver found or registered. Describing one
 * loads it; one that does not load is described with no devices and a reason. */
MOE_API int32_t moe_backend_count(void);
MOE_API moe_status moe_backend_describe(int32_t index, moe_backend_info *info);

/* Opens `name` ("cuda", "cuda:1"). NULL means MOE_BACKEND, else the best device present. A named
 * backend that cannot open is an error, never a fall back. `options` may be NULL. */
MOE_API moe_status moe_device_open(const char *name, const moe_device_options *options,
                                   moe_device **device);
MOE_API void moe_device_close(moe_device *device);
MOE_API moe_status moe_device_describe(const moe_device *device, moe_device_info *info);

/* Waits for the work on `stream`, and reports a failure in it. */
MOE_API moe_status moe_device_synchronize(moe_device *device, void *stream);

/* For programs with no vendor header; memory from the vendor's own allocator works as well. The
 * copies are ordered on `stream` and return when they are done. */
MOE_API moe_status moe_memory_allocate(moe_device *device, int64_t bytes, void **memory);
MOE_API void moe_memory_free(moe_device *device, void *memory);
MOE_API moe_status moe_memory_upload(moe_device *device, void *stream, void *memory, int64_t offset,
                                     const void *host, int64_t bytes);
MOE_API moe_status moe_memory_download(moe_device *device, void *stream, void *host, void *memory,
                                       int64_t offset, int64_t bytes);

/* The bits in one element, or 0 for an unknown type. */
MOE_API int32_t moe_dtype_bits(moe_dtype dtype);

/* The bytes from a tensor's first element to the end of its last: 0 if it is absent or empty, and
 * -1 if it is not a valid view. */
MOE_API int64_t moe_tensor_bytes(const moe_tensor *tensor);

/* Allocates that many bytes, for moe_memory_free, and makes them the tensor's memory. If `host` is
 * not NULL it holds the same bytes, which are uploaded. */
MOE_API moe_status moe_tensor_allocate(moe_device *device, void *stream, moe_tensor *tensor,
                                       const void *host);

/* ---- The context of a compute call ----------------------------------------------------------- */

/* What calls need. The workspace for T tokens serves every smaller T; `saved` is exactly a + b*T.
 */
typedef struct moe_sizes {
    int64_t workspace;
    int64_t saved;
} moe_sizes;

enum {
    MOE_BATCH_INVARIANT = 1, /* a token's output has the same bits alone or in any batch */
    MOE_ALLOW_TF32 = 2,      /* fp32 products may be less exact, down to TF32's 11 bits */
    /* FP8 and MXFP4 experts may quantise their activations to FP8: see docs/quantised.md. */
    MOE_ALLOW_FP8 = 4,
    /* On the CPU, GEMMs over quantised weights may round their input to int8: see docs/cpu.md. */
    MOE_ALLOW_INT8 = 8,
    /* On the CPU, the calling thread may leave GEMMs to the others, and so keep its caches. */
    MOE_SPARE_CALLER = 16
};

/* Lends a CPU kernel the caller's own threads. It must call `work(job)` at least once, and return
 * when every such call has. Up to `threads` calls at once share the work; the calls never wait for
 * each other, so a pool may use only the threads that are free. */
typedef void moe_run_threads(void *user, int32_t threads, void (*work)(void *job), void *job);

typedef struct moe_context {
    uint64_t size;
    moe_device *device;
    void *stream; /* cudaStream_t, hipStream_t or cl_command_queue; NULL is the default one */
    moe_buffer workspace;
    /* If set, the call only checks its shapes and raises these sizes to what it needs. Handles may
     * then be null. A forward call's answer holds with and without `saved`. */
    moe_sizes *measure;
    uint32_t flags;
    int32_t threads; /* on the CPU; default: OpenMP's count, or without it the processors' */
    /* If set, called after each kernel is enqueued, with the step it serves and its name. */
    void (*trace)(void *user, const char *step, const char *kernel);
    void *trace_user;
    moe_run_threads *run_threads; /* if set, the library starts no thread of its own */
    void *run_threads_user;
    /* The most that the persistent GEMMs of NVIDIA cards may hold; default: MOE_MULTIPROCESSORS,
     * else all. It changes no result and no size. */
    int64_t multiprocessors;
} moe_context;

#ifdef __cplusplus
}
#endif
#endif
