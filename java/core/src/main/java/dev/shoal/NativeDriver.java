package dev.shoal;

import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeChecked;
import static dev.shoal.NativeLibrary.invokeVoid;
import static dev.shoal.NativeLibrary.link;
import static dev.shoal.NativeLibrary.linkFallible;
import static dev.shoal.NativeLibrary.linkVoid;
import static dev.shoal.NativeLibrary.readString;
import static java.lang.foreign.ValueLayout.ADDRESS;

import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;

/** Binds include/shoal/driver.h. See {@link NativeLibrary}. */
final class NativeDriver {
  private static final MethodHandle SHOAL_DRIVER_OPEN =
      linkFallible("shoal_driver_open", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_ADDRESS =
      link("shoal_driver_address", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_SECRET =
      link("shoal_driver_secret", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_WAIT =
      linkFallible("shoal_driver_wait", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_DRAIN = linkVoid("shoal_driver_drain", ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_ABORT = linkVoid("shoal_driver_abort", ADDRESS);
  private static final MethodHandle SHOAL_DRIVER_CLOSE = linkVoid("shoal_driver_close", ADDRESS);

  private NativeDriver() {}

  /** Returns a new driver for a {@code shoal_driver_options}. */
  static MemorySegment open(Arena arena, MemorySegment options) {
    MemorySegment out = arena.allocate(ADDRESS);
    invokeChecked(error -> (int) SHOAL_DRIVER_OPEN.invokeExact(options, out, error));
    return out.get(ADDRESS, 0);
  }

  static String getAddress(MemorySegment driver) {
    return readString(invoke(() -> (MemorySegment) SHOAL_DRIVER_ADDRESS.invokeExact(driver)));
  }

  static String getSecret(MemorySegment driver) {
    return readString(invoke(() -> (MemorySegment) SHOAL_DRIVER_SECRET.invokeExact(driver)));
  }

  static void awaitCompletion(MemorySegment driver) {
    invokeChecked(
        error -> (int) SHOAL_DRIVER_WAIT.invokeExact(driver, NativeLibrary.INTERRUPT, error));
  }

  static void drain(MemorySegment driver) {
    invokeVoid(() -> {
      SHOAL_DRIVER_DRAIN.invokeExact(driver);
    });
  }

  static void abort(MemorySegment driver) {
    invokeVoid(() -> {
      SHOAL_DRIVER_ABORT.invokeExact(driver);
    });
  }

  static void close(MemorySegment driver) {
    invokeVoid(() -> {
      SHOAL_DRIVER_CLOSE.invokeExact(driver);
    });
  }
}
