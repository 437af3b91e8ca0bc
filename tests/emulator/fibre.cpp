#include "tests/emulator/fibre.h"

#if defined(__SANITIZE_ADDRESS__)
#define MOE_FIBRE_ASAN
#elif defined(__has_feature)
#if __has_feature(address_sanitizer)
#define MOE_FIBRE_ASAN
#endif
#endif

#ifdef MOE_FIBRE_ASAN
#include <sanitizer/asan_interface.h>
#endif

#ifdef MOE_FIBRE_OWN_SWITCH
/* Pushes the registers that a call preserves, exchanges stacks, and pops the other fibre's. */
extern "C" void moe_switch_stack(void **from, void *to);
asm(R"(
    .pushsection .text
    .hidden moe_switch_stack
    .globl moe_switch_stack
    .type moe_switch_stack, @function
moe_switch_stack:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");
#endif

namespace moe::emulator
{
namespace
{

void (*fibre_entry)();

/* AddressSanitizer must be told of each change of stack. It also reveals the host thread's. */
#ifdef MOE_FIBRE_ASAN
Fibre *departed;

void depart(Fibre *from, const Fibre *to, void **fake_stack)
{
    departed = from;
    __sanitizer_start_switch_fiber(fake_stack, to->stack, to->stack_bytes);
}

void arrive(void *fake_stack)
{
    __sanitizer_finish_switch_fiber(fake_stack, &departed->stack, &departed->stack_bytes);
}
#else
void depart(Fibre *, const Fibre *, void **)
{
}

void arrive(void *)
{
}
#endif

void enter()
{
    arrive(nullptr);
    fibre_entry();
}

} // namespace

void start_fibre(Fibre *fibre, void *stack, size_t stack_bytes, void (*entry)())
{
    fibre_entry = entry;
    fibre->stack = stack;
    fibre->stack_bytes = stack_bytes;
#ifdef MOE_FIBRE_ASAN
    __asan_unpoison_memory_region(stack, stack_bytes); /* its last user never unwound */
#endif
#ifdef MOE_FIBRE_OWN_SWITCH
    /* Six registers, where to go, and a null in place of that function's return address. */
    void **frame = reinterpret_cast<void **>(static_cast<char *>(stack) + stack_bytes) - 8;
    for (int i = 0; i < 8; i++)
        frame[i] = i == 6 ? reinterpret_cast<void *>(enter) : nullptr;
    fibre->top = frame;
#else
    getcontext(&fibre->context);
    fibre->context.uc_stack.ss_sp = stack;
    fibre->context.uc_stack.ss_size = stack_bytes;
    makecontext(&fibre->context, enter, 0);
#endif
}

void switch_fibre(Fibre *from, Fibre *to, bool forever)
{
    void *fake_stack = nullptr;
    depart(from, to, forever ? nullptr : &fake_stack);
#ifdef MOE_FIBRE_OWN_SWITCH
    moe_switch_stack(&from->top, to->top);
#else
    swapcontext(&from->context, &to->context);
#endif
    arrive(fake_stack);
}

} // namespace moe::emulator
