package dev.shoal;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BOOLEAN;
import static java.lang.foreign.ValueLayout.JAVA_INT;

import java.lang.foreign.Arena;
import java.lang.foreign.FunctionDescriptor;
import java.lang.foreign.Linker;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.SymbolLookup;
import java.lang.invoke.MethodHandle;
import java.lang.invoke.MethodHandles;
import java.util.List;

/**
 * Linking, error handling and string conversion for the classes that bind libshoal's headers:
 * {@link NativeClient}, {@link NativeDriver}, {@link NativeGroup} and {@link NativeServer}.
 *
 * <p>Those classes do not validate arguments. Each keeps its method handles in static final fields,
 * which the JIT compiler turns into direct calls. A field has the name of its C function in upper
 * case, which NativeAbiTest relies on. No downcall is {@code critical}: most can block or take a
 * lock, and a critical call would stall garbage collection meanwhile.
 */
@SuppressWarnings("restricted")
final class NativeLibrary {
  /** A downcall that takes a {@code shoal_error *} and returns a {@code shoal_code}. */
  @FunctionalInterface
  interface FallibleDowncall {
    int invoke(MemorySegment error) throws Throwable;
  }

  /** A downcall that returns a value. */
  @FunctionalInterface
  interface ValueDowncall<T> {
    T invoke() throws Throwable;
  }

  /**
   * A downcall that returns void. Its lambda needs a block body: as an expression, {@code
   * invokeExact} would be typed as returning Object.
   */
  @FunctionalInterface
  interface VoidDowncall {
    void invoke() throws Throwable;
  }

  private static final SymbolLookup SYMBOLS = NativeLoader.loadLibrary();

  /** A {@code shoal_interrupt} that cancels a wait once the waiting Java thread is interrupted. */
  static final MemorySegment INTERRUPT = createInterrupt();

  private NativeLibrary() {}

  /** Links a function of libshoal that returns {@code result}. */
  static MethodHandle link(String name, MemoryLayout result, MemoryLayout... parameters) {
    return link(name, FunctionDescriptor.of(result, parameters));
  }

  /** Links a function of libshoal that returns {@code shoal_code}. */
  static MethodHandle linkFallible(String name, MemoryLayout... parameters) {
    return link(name, JAVA_INT, parameters);
  }

  /** Links a function of libshoal that returns void. */
  static MethodHandle linkVoid(String name, MemoryLayout... parameters) {
    return link(name, FunctionDescriptor.ofVoid(parameters));
  }

  private static MethodHandle link(String name, FunctionDescriptor descriptor) {
    return Linker.nativeLinker().downcallHandle(SYMBOLS.findOrThrow(name), descriptor);
  }

  /** Runs {@code downcall}, and throws a {@link ShoalException} unless it returns SHOAL_OK. */
  static void invokeChecked(FallibleDowncall downcall) {
    try (Arena arena = Arena.ofConfined()) {
      invokeChecked(arena.allocate(Structs.ERROR), downcall);
    }
  }

  /** Like {@link #invokeChecked(FallibleDowncall)}, with a preallocated {@code shoal_error}. */
  static void invokeChecked(MemorySegment error, FallibleDowncall downcall) {
    if (!tryInvoke(error, downcall)) {
      throw toException(error, null);
    }
  }

  /** Runs {@code downcall}. Returns true for SHOAL_OK; otherwise {@code error} has the cause. */
  static boolean tryInvoke(MemorySegment error, FallibleDowncall downcall) {
    try {
      return downcall.invoke(error) == Code.OK.ordinal();
    } catch (Throwable e) {
      throw toUnchecked(e);
    }
  }

  static <T> T invoke(ValueDowncall<T> downcall) {
    try {
      return downcall.invoke();
    } catch (Throwable e) {
      throw toUnchecked(e);
    }
  }

  static void invokeVoid(VoidDowncall downcall) {
    try {
      downcall.invoke();
    } catch (Throwable e) {
      throw toUnchecked(e);
    }
  }

  /** {@code invokeExact} declares Throwable, although a downcall throws no checked exception. */
  private static RuntimeException toUnchecked(Throwable failure) {
    return switch (failure) {
      case RuntimeException e -> e;
      case Error e -> throw e;
      default -> throw new AssertionError(failure);
    };
  }

  /** Converts a {@code shoal_error}. {@code outcome} may be null. */
  static ShoalException toException(MemorySegment error, Outcome outcome) {
    Code code = Code.values()[error.get(JAVA_INT, Structs.offsetOf(Structs.ERROR, "code"))];
    String message = error.getString(Structs.offsetOf(Structs.ERROR, "message"));
    return new ShoalException(code, message, outcome);
  }

  /** Returns {@code text} as a UTF-8 C string in {@code arena}, or NULL if it is null. */
  static MemorySegment allocateString(Arena arena, String text) {
    if (text == null) {
      return MemorySegment.NULL;
    }
    if (text.indexOf('\0') >= 0) {
      throw ShoalException.invalidArgument(
          "\"%s\" contains a NUL character", text.replace("\0", "\\0"));
    }
    return arena.allocateFrom(text);
  }

  /** Returns an array of C strings in {@code arena}. */
  static MemorySegment allocateStrings(Arena arena, List<String> texts) {
    MemorySegment pointers = arena.allocate(ADDRESS, texts.size());
    for (int i = 0; i < texts.size(); i++) {
      pointers.setAtIndex(ADDRESS, i, allocateString(arena, texts.get(i)));
    }
    return pointers;
  }

  /** Copies the UTF-8 C string at {@code pointer}. */
  static String readString(MemorySegment pointer) {
    return pointer.reinterpret(Long.MAX_VALUE).getString(0);
  }

  private static MemorySegment createInterrupt() {
    FunctionDescriptor descriptor = FunctionDescriptor.of(JAVA_BOOLEAN, ADDRESS);
    MethodHandle target;
    try {
      target =
          MethodHandles.lookup()
              .findStatic(NativeLibrary.class, "isInterrupted", descriptor.toMethodType());
    } catch (ReflectiveOperationException e) {
      throw new AssertionError(e);
    }
    MemorySegment interrupt = Arena.global().allocate(Structs.INTERRUPT);
    interrupt.set(
        ADDRESS,
        Structs.offsetOf(Structs.INTERRUPT, "check"),
        Linker.nativeLinker().upcallStub(target, descriptor, Arena.global()));
    return interrupt;
  }

  /**
   * The upcall of {@link #INTERRUPT}. An exception that left it would terminate the JVM, so one
   * cancels the wait instead. A subclass of Thread may override {@code isInterrupted}.
   */
  private static boolean isInterrupted(MemorySegment context) {
    try {
      return Thread.currentThread().isInterrupted();
    } catch (Throwable _) {
      return true;
    }
  }
}
