// Makes a process see a processor with AVX2 and nothing later, for peers that have no such switch.
// It is preloaded. Linux turns each CPUID instruction into a fault, and the handler answers it.

#include <asm/prctl.h>
#include <cpuid.h>
#include <signal.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

namespace {

bool allow_cpuid(bool allowed) { return syscall(SYS_arch_prctl, ARCH_SET_CPUID, allowed) == 0; }

void answer(int number, siginfo_t* info, void* context) {
  greg_t* registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  const void* instruction = reinterpret_cast<void*>(registers[REG_RIP]);
  if (info->si_code != SI_KERNEL || std::memcmp(instruction, "\x0f\xa2", 2) != 0) {
    signal(number, SIG_DFL);
    return;
  }
  const unsigned leaf = registers[REG_RAX], subleaf = registers[REG_RCX];
  unsigned a, b, c, d;
  allow_cpuid(true);
  __cpuid_count(leaf, subleaf, a, b, c, d);
  allow_cpuid(false);
  if (leaf == 7 && subleaf == 0) {
    // The bits of AVX-512 and AMX.
    b &= ~0xdc230000u;
    c &= ~0x00005842u;
    d &= ~0x03c0010cu;
  } else if (leaf == 7) {
    // AVX-VNNI, bfloat16 and AVX10.
    a = b = c = d = 0;
  }
  registers[REG_RAX] = a;
  registers[REG_RBX] = b;
  registers[REG_RCX] = c;
  registers[REG_RDX] = d;
  registers[REG_RIP] += 2;
}

__attribute__((constructor)) void start() {
  struct sigaction action = {};
  action.sa_sigaction = answer;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  if (!allow_cpuid(false)) {
    std::perror("this processor cannot hide its instructions");
    _exit(1);
  }
}

}  // namespace
