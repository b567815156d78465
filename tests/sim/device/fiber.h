// The smallest coroutine that will do. swapcontext makes a system call per switch, so it is only
// the fallback.
#pragma once

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) && !defined(CUDASIM_PORTABLE_FIBERS)

extern "C" void cudasim_switch_stack(void **from, void *to);

// NOLINTNEXTLINE(portability-no-assembler): the fallback is below
asm(R"(
    .pushsection .text
    .hidden cudasim_switch_stack
    .globl cudasim_switch_stack
cudasim_switch_stack:
    push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx
    ret
    .popsection
)");

namespace sim
{

class Fiber
{
  public:
    // The entry function must never return.
    void prepare(char *stack, size_t bytes, void (*entry)())
    {
        constexpr int saved_registers = 6;
        void **top = reinterpret_cast<void **>(stack + bytes);
        *--top = nullptr; // stands for a return address, and so gives the ABI's alignment
        *--top = reinterpret_cast<void *>(entry);
        top[-2] = nullptr; // %rbp: ends a sanitizer's walk up the stack
        stack_pointer_ = static_cast<void *>(top - saved_registers);
    }

    void switch_to(Fiber &other)
    {
        cudasim_switch_stack(&stack_pointer_, other.stack_pointer_);
    }

  private:
    void *stack_pointer_;
};

} // namespace sim

#else

#include <ucontext.h>

namespace sim
{

class Fiber
{
  public:
    void prepare(char *stack, size_t bytes, void (*entry)())
    {
        getcontext(&context_);
        context_.uc_stack.ss_sp = stack;
        context_.uc_stack.ss_size = bytes;
        context_.uc_link = nullptr;
        makecontext(&context_, entry, 0);
    }

    void switch_to(Fiber &other)
    {
        swapcontext(&context_, &other.context_);
    }

  private:
    ucontext_t context_;
};

} // namespace sim

#endif
