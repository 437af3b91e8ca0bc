/* Making a call: measure it, run it twice, and see that it wrote only where it may. */
#include "block.h"

#include <stdio.h>
#include <string.h>

enum { MEASURING, FIRST_PASS, SECOND_PASS, REPEATING };

static void download(check *c, const block *b, unsigned char *to, int64_t offset, int64_t bytes)
{
    check_status(c, "moe_memory_download",
                 moe_memory_download(c->device, NULL, to, b->device, offset, bytes));
}

/* What lies in the workspace and in `saved` beforehand must not matter, so the passes differ. */
static void upload_all(check *c, int rubbish)
{
    for (block *b = c->blocks; b; b = b->next) {
        if (!b->image || (b->role == BLOCK_INPUT && b->uploaded))
            continue;
        if (b->role == BLOCK_WORKSPACE || b->role == BLOCK_SAVED)
            memset(b->image + GUARD_BYTES, rubbish, (size_t)(b->bytes - GUARD_BYTES - GUARD_BYTES));
        check_status(c, "moe_memory_upload",
                     moe_memory_upload(c->device, NULL, b->device, 0, b->image, b->bytes));
        b->uploaded = true;
    }
}

static void expect_bytes(check *c, const block *b, const unsigned char *got,
                         const unsigned char *want, const char *complaint)
{
    if (memcmp(got, want, (size_t)b->bytes) == 0)
        return;
    int64_t at = 0;
    while (got[at] == want[at])
        at++;
    check_fail(c, "%s %s, first at byte %lld", b->name, complaint,
               (long long)(at - (b->elements.dtype ? b->elements.offset : GUARD_BYTES)));
}

static void expect_guards(check *c, const block *b)
{
    unsigned char guards[2 * GUARD_BYTES];
    download(c, b, guards, 0, GUARD_BYTES);
    download(c, b, guards + GUARD_BYTES, b->bytes - GUARD_BYTES, GUARD_BYTES);
    for (size_t i = 0; i < sizeof guards; i++)
        if (guards[i] != GUARD_VALUE) {
            check_fail(c, "%s was written %s", b->name,
                       i < GUARD_BYTES ? "before its start" : "past its end");
            return;
        }
}

/* Takes the elements, and none of the gaps between them, into the block's image. */
static void take_elements(const block *b, const unsigned char *from)
{
    const moe_tensor t = ref_as_3d(b->elements);
    const int64_t size = ref_element_bytes(t.dtype);
    const int64_t run = t.stride[2] == 1 ? t.shape[2] : 1;
    for (int64_t r = 0; r < t.shape[0] * t.shape[1]; r++)
        for (int64_t i = 0; i < t.shape[2]; i += run) {
            const int64_t element =
                r / t.shape[1] * t.stride[0] + r % t.shape[1] * t.stride[1] + i * t.stride[2];
            const int64_t at = t.offset + element * size;
            memcpy(b->image + at, from + at, (size_t)(run * size));
        }
}

static void keep_first_pass(check *c)
{
    for (block *b = c->blocks; b; b = b->next)
        if (b->role == BLOCK_OUTPUT) {
            b->first = ref_allocate(b->bytes);
            download(c, b, b->first, 0, b->bytes);
        }
}

static void collect(check *c, block *b)
{
    const int64_t mark = ref_mark();
    if (b->role == BLOCK_WORKSPACE || b->role == BLOCK_SAVED)
        expect_guards(c, b);
    if (b->role == BLOCK_SAVED) {
        download(c, b, b->image, 0, b->bytes);
    } else if (b->role == BLOCK_OUTPUT) {
        unsigned char *now = ref_allocate(b->bytes);
        download(c, b, now, 0, b->bytes);
        if (b->first && !c->unrepeatable)
            expect_bytes(c, b, now, b->first, "differs between two equal calls");
        take_elements(b, now);
        expect_bytes(c, b, now, b->image, "was written outside its elements");
        memcpy(b->image, now, (size_t)b->bytes);
    } else if (b->role == BLOCK_INPUT && b->image && !c->observer) {
        unsigned char *now = ref_allocate(b->bytes);
        download(c, b, now, 0, b->bytes);
        expect_bytes(c, b, now, b->image, "is no output of this call, but changed");
    }
    b->role = BLOCK_INPUT;
    ref_release(mark);
}

void run_begin(check *c)
{
    c->pass = MEASURING;
    c->sizes = (moe_sizes){0};
    c->context.measure = &c->sizes;
}

bool run_continue(check *c, const char *call, moe_status status)
{
    check_status(c, call, status);
    if (c->pass == MEASURING) {
        const block *b = block_new(c, "workspace", BLOCK_WORKSPACE, c->sizes.workspace);
        c->context.workspace = (moe_buffer){b->device, GUARD_BYTES, c->sizes.workspace};
        c->context.measure = NULL;
        c->pass = c->observer ? SECOND_PASS : FIRST_PASS;
        upload_all(c, GUARD_VALUE);
        return true;
    }
    if (c->pass != REPEATING)
        check_status(c, call, moe_device_synchronize(c->device, NULL));
    if (c->pass == FIRST_PASS) {
        keep_first_pass(c);
        upload_all(c, 0x5B);
        c->pass = SECOND_PASS;
        return true;
    }
    if (c->pass == SECOND_PASS)
        for (block *b = c->blocks; b; b = b->next)
            collect(c, b);
    c->pass = REPEATING;
    if (c->observer && c->observer->repeat(c->observer->user, c, strstr(call, "_backward") != NULL))
        return true;
    block_free_newest(c);
    c->context.workspace = (moe_buffer){0};
    return false;
}
