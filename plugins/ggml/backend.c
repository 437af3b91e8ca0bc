/* libmoe as a ggml backend: an accelerator whose memory is the host's. It has a buffer type of its
 * own because llama.cpp would otherwise give the experts' weights to ggml's repacking buffer. */
#include "plugins/ggml/block.h"
#include "plugins/ggml/compute.h"

#include <ggml-backend-impl.h>
#include <ggml-impl.h>
#include <stdlib.h>
#include <string.h>

#define NAME "libmoe"

static struct ggml_backend_reg registry;
static struct ggml_backend_device device;
static struct ggml_backend_buffer_type allocated, mapped;
static bool has_int8;

/* NOLINTBEGIN(misc-unused-parameters): ggml sets its callbacks' parameters */

/* ---- Buffers: ggml's own for the CPU, under our types ---------------------------------------- */

static ggml_backend_buffer_t adopt(ggml_backend_buffer_t buffer, ggml_backend_buffer_type_t type)
{
    if (buffer)
        buffer->buft = type;
    return buffer;
}

static const char *buffer_name(ggml_backend_buffer_type_t type)
{
    return type == &mapped ? NAME "_Mapped" : NAME;
}

static ggml_backend_buffer_t buffer_allocate(ggml_backend_buffer_type_t type, size_t size)
{
    return adopt(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size), type);
}

static size_t buffer_alignment(ggml_backend_buffer_type_t type)
{
    return ggml_backend_buft_get_alignment(ggml_backend_cpu_buffer_type());
}

static bool buffer_is_host(ggml_backend_buffer_type_t type)
{
    return true;
}

/* ---- A backend: one for each of llama.cpp's contexts ----------------------------------------- */

static const char *backend_name(ggml_backend_t backend)
{
    return NAME;
}

static void backend_free(ggml_backend_t backend)
{
    engine_close(backend->context);
    free(backend);
}

static enum ggml_status backend_compute(ggml_backend_t backend, struct ggml_cgraph *graph)
{
    return engine_compute(backend->context, graph);
}

static void backend_set_threads(ggml_backend_t backend, int threads)
{
    ((engine *)backend->context)->context.threads = threads;
}

static ggml_backend_t backend_new(ggml_backend_dev_t owner, const char *parameters)
{
    static ggml_guid guid = {0x6c, 0x69, 0x62, 0x6d, 0x6f, 0x65, 0x4b, 0x1d,
                             0x9a, 0x37, 0xe2, 0x50, 0x8c, 0x14, 0x7f, 0xc3};
    struct {
        struct ggml_backend backend;
        engine engine;
    } *both = malloc(sizeof *both);
    if (!both || !engine_open(&both->engine)) {
        free(both);
        return NULL;
    }
    both->backend = (struct ggml_backend){
        .guid = &guid,
        .iface = {.get_name = backend_name, .free = backend_free, .graph_compute = backend_compute},
        .device = owner,
        .context = &both->engine};
    return &both->backend;
}

/* ---- The device ------------------------------------------------------------------------------ */

static const char *device_name(ggml_backend_dev_t self)
{
    return NAME;
}

static const char *device_description(ggml_backend_dev_t self)
{
    return "libmoe's experts on the CPU";
}

static void device_memory(ggml_backend_dev_t self, size_t *available, size_t *total)
{
    *available = *total = 0;
}

static enum ggml_backend_dev_type device_type(ggml_backend_dev_t self)
{
    return GGML_BACKEND_DEVICE_TYPE_ACCEL;
}

static void device_properties(ggml_backend_dev_t self, struct ggml_backend_dev_props *properties)
{
    *properties = (struct ggml_backend_dev_props){.name = NAME,
                                                  .description = device_description(self),
                                                  .type = device_type(self),
                                                  .caps = {.buffer_from_host_ptr = true}};
#ifdef MOE_GGML_HAS_MMAP_SUPPORT
    properties->caps.mmap_support = true;
#endif
}

static ggml_backend_buffer_type_t device_buffer_type(ggml_backend_dev_t self)
{
    return &allocated;
}

static ggml_backend_buffer_t device_map(ggml_backend_dev_t self, void *bytes, size_t size,
                                        size_t largest_tensor)
{
    return adopt(ggml_backend_cpu_buffer_from_ptr(bytes, size), &mapped);
}

static bool device_reads(ggml_backend_dev_t self, ggml_backend_buffer_type_t type)
{
    return ggml_backend_buft_is_host(type);
}

/* It takes every batch size: llama.cpp places a weight once, and what we then declined would run on
 * ggml's unrepacked kernels. */
static bool device_takes(ggml_backend_dev_t self, const struct ggml_tensor *node)
{
    if (ggml_op_is_empty(node->op))
        return true;
    return has_int8 && (is_product(node) || continues_block(node));
}

/* ---- The registry ---------------------------------------------------------------------------- */

static const char *registry_name(ggml_backend_reg_t self)
{
    return NAME;
}

static size_t registry_count(ggml_backend_reg_t self)
{
    return 1;
}

static ggml_backend_dev_t registry_device(ggml_backend_reg_t self, size_t index)
{
    return &device;
}

static void *registry_function(ggml_backend_reg_t self, const char *name)
{
    return strcmp(name, "ggml_backend_set_n_threads") == 0 ? (void *)backend_set_threads : NULL;
}

/* NOLINTEND(misc-unused-parameters) */

/* ggml's structs change while GGML_BACKEND_API_VERSION does not, and llama.cpp's copy of it adds
 * operations between two versions. */
static bool is_compatible(void)
{
    const bool same_version = strcmp(ggml_version(), MOE_GGML_VERSION) == 0;
    if (same_version && strcmp(ggml_op_name(GGML_OP_GLU), "GLU") == 0)
        return true;
    GGML_LOG_ERROR(
        "libmoe: this backend was built for ggml " MOE_GGML_VERSION
        ", and the program has %s%s: build it again, with MOE_GGML at the program's ggml\n",
        same_version ? "another revision of " : "", ggml_version());
    return false;
}

MOE_API ggml_backend_reg_t ggml_backend_init(void)
{
    engine probe;
    if (!is_compatible() || !engine_open(&probe))
        return NULL;
    has_int8 = engine_has_int8(&probe);
    engine_close(&probe);
    if (!has_int8)
        GGML_LOG_WARN(
            "libmoe: this processor has none of its int8 kernels, so ggml runs the experts\n");
    allocated = mapped =
        (struct ggml_backend_buffer_type){.iface = {.get_name = buffer_name,
                                                    .alloc_buffer = buffer_allocate,
                                                    .get_alignment = buffer_alignment,
                                                    .is_host = buffer_is_host},
                                          .device = &device};
    device = (struct ggml_backend_device){.iface = {.get_name = device_name,
                                                    .get_description = device_description,
                                                    .get_memory = device_memory,
                                                    .get_type = device_type,
                                                    .get_props = device_properties,
                                                    .init_backend = backend_new,
                                                    .get_buffer_type = device_buffer_type,
                                                    .buffer_from_host_ptr = device_map,
                                                    .supports_op = device_takes,
                                                    .supports_buft = device_reads},
                                          .reg = &registry};
    registry = (struct ggml_backend_reg){.api_version = GGML_BACKEND_API_VERSION,
                                         .iface = {.get_name = registry_name,
                                                   .get_device_count = registry_count,
                                                   .get_device = registry_device,
                                                   .get_proc_address = registry_function}};
    return &registry;
}
