package dev.shoal;

import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeVoid;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;

/**
 * The C allocator, for memory that outlives a call or that libshoal allocated.
 *
 * <p>An {@link Arena} does not fit these uses. It zeroes memory, which faults in small pages before
 * huge pages can be requested, and closing a shared one requires a handshake with every thread.
 */
@SuppressWarnings("restricted")
final class NativeMemory {
  private static final long CACHE_LINE_BYTES = 64;
  private static final long HUGE_PAGE_BYTES = 2L << 20;
  private static final int MADV_HUGEPAGE = 14;
  private static final MemorySegment RTLD_DEFAULT = MemorySegment.NULL;

  private static final Linker LINKER = Linker.nativeLinker();
  private static final MethodHandle DLSYM =
      LINKER.downcallHandle(
          LINKER.defaultLookup().findOrThrow("dlsym"),
          FunctionDescriptor.of(ADDRESS, ADDRESS, ADDRESS));
  private static final MethodHandle MEMALIGN =
      linkGlobal("memalign", FunctionDescriptor.of(ADDRESS, JAVA_LONG, JAVA_LONG));
  private static final MethodHandle MADVISE =
      linkGlobal("madvise", FunctionDescriptor.of(JAVA_INT, ADDRESS, JAVA_LONG, JAVA_INT));
  private static final MethodHandle FREE = linkGlobal("free", FunctionDescriptor.ofVoid(ADDRESS));

  private NativeMemory() {}

  /** Returns uninitialized memory, aligned to a cache line, to be passed to {@link #free}. */
  static MemorySegment allocate(long sizeBytes) {
    boolean isHuge = sizeBytes >= HUGE_PAGE_BYTES;
    long alignment = isHuge ? HUGE_PAGE_BYTES : CACHE_LINE_BYTES;
    MemorySegment memory = invoke(() -> (MemorySegment) MEMALIGN.invokeExact(alignment, sizeBytes));
    if (memory.address() == 0) {
      throw new ShoalException(
          Code.RESOURCE_EXHAUSTED,
          "cannot allocate " + sizeBytes + " bytes of native memory",
          null);
    }
    if (isHuge) {
      // Only a hint, so a failure is ignored.
      invoke(() -> (int) MADVISE.invokeExact(memory, sizeBytes, MADV_HUGEPAGE));
    }
    return memory.reinterpret(sizeBytes);
  }

  /** Frees memory from {@link #allocate} or from libshoal's malloc. NULL is ignored. */
  static void free(MemorySegment memory) {
    invokeVoid(() -> {
      FREE.invokeExact(memory);
    });
  }

  /**
   * Resolves {@code name} as the dynamic linker does for libshoal. {@link Linker#defaultLookup}
   * would return glibc's own function even when LD_PRELOAD has replaced the allocator.
   */
  private static MethodHandle linkGlobal(String name, FunctionDescriptor descriptor) {
    try (Arena arena = Arena.ofConfined()) {
      MemorySegment symbol = arena.allocateFrom(name);
      return LINKER.downcallHandle(
          invoke(() -> (MemorySegment) DLSYM.invokeExact(RTLD_DEFAULT, symbol)), descriptor);
    }
  }
}
