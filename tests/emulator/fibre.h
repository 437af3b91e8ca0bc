/* Switching between stacks. */
#ifndef MOE_EMULATOR_FIBRE_H
#define MOE_EMULATOR_FIBRE_H

#include <stddef.h>

/* swapcontext makes a system call, and so is some fifty times slower than our own switch. */
#if defined(__x86_64__) && defined(__ELF__)
#define MOE_FIBRE_OWN_SWITCH
#else
#include <ucontext.h>
#endif

namespace moe::emulator
{

/* One that has never been started stands for the host thread. */
struct Fibre {
#ifdef MOE_FIBRE_OWN_SWITCH
    void *top;
#else
    ucontext_t context;
#endif
    const void *stack;
    size_t stack_bytes;
};

/* Sets a fibre up to run `entry`, which must not return, when it is next switched to. */
void start_fibre(Fibre *fibre, void *stack, size_t stack_bytes, void (*entry)());

/* `forever` says that `from` will not be resumed. */
void switch_fibre(Fibre *from, Fibre *to, bool forever);

} // namespace moe::emulator
#endif
