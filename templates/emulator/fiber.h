// A stack of its own for each CUDA thread, so that it can stop at a barrier and go on later.
#pragma once

#include <stdlib.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#endif

#ifdef __x86_64__
// swapcontext makes a system call, which would take most of the emulator's time.
extern "C" void jagforge_switch_stack(void** save, void* next);
asm(R"(
  .pushsection .text
  .local jagforge_switch_stack
  .type jagforge_switch_stack, @function
jagforge_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#endif

namespace emulator {

class Fiber {
 public:
  static constexpr size_t kGuard = 64 << 10, kStack = 256 << 10;

  Fiber() = default;
  Fiber(const Fiber&) = delete;

  ~Fiber() {
    if (stack_) munmap(stack_ - kGuard, kGuard + kStack);
  }

  const char* stack() const { return stack_; }

  // `entry` never returns: it ends by switching away for the last time. Stacks of different
  // `number`s begin at different places in a page, or they would all share a few cache sets.
  void reset(void (*entry)(), [[maybe_unused]] unsigned number) {
    if (!stack_) {
      void* pages = mmap(nullptr, kGuard + kStack, PROT_READ | PROT_WRITE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (pages == MAP_FAILED) throw std::bad_alloc();
      mprotect(pages, kGuard, PROT_NONE);
      stack_ = static_cast<char*>(pages) + kGuard;
    }
#if defined(__SANITIZE_ADDRESS__) && defined(__x86_64__)
    // Only the frames that never returned are still poisoned.
    if (char* left = static_cast<char*>(context_))
      ASAN_UNPOISON_MEMORY_REGION(left, stack_ + kStack - left);
#elif defined(__SANITIZE_ADDRESS__)
    ASAN_UNPOISON_MEMORY_REGION(stack_, kStack);
#endif
#ifdef __x86_64__
    void** top = reinterpret_cast<void**>(stack_ + kStack - number * 7 % 64 * 64);
    *--top = nullptr;
    *--top = reinterpret_cast<void*>(entry);
    context_ = top - 6;  // the registers that a switch pops
#else
    getcontext(&context_);
    context_.uc_stack.ss_sp = stack_;
    context_.uc_stack.ss_size = kStack;
    makecontext(&context_, entry, 0);
#endif
  }

  void switch_to(Fiber& next) {
#ifdef __x86_64__
    jagforge_switch_stack(&context_, next.context_);
#else
    swapcontext(&context_, &next.context_);
#endif
  }

 private:
  char* stack_ = nullptr;
#ifdef __x86_64__
  void* context_ = nullptr;
#else
  ucontext_t context_;
#endif
};

}  // namespace emulator
