/**
 * Shoal's task servers, collectives, client and driver, inside a JVM.
 *
 * <p><b>Data.</b> A parameter of type {@code Object} takes a primitive array, a {@link
 * java.nio.Buffer} from its position to its limit, or the result of {@link dev.shoal.DataType#of}.
 * A direct buffer is used in place, and must have the native byte order. Anything else is copied.
 * No call moves a buffer's position or keeps the data after it has returned.
 *
 * <p><b>Failures</b> throw {@link dev.shoal.ShoalException}. An interrupt cancels a blocked call
 * with the code {@code CANCELLED} and leaves the thread's interrupt status set. {@code close()} is
 * idempotent, and any other use after it throws {@link java.lang.IllegalStateException}.
 *
 * <p><b>Native access.</b> The package calls libshoal through {@link java.lang.foreign}. Run the
 * JVM with {@code --enable-native-access=ALL-UNNAMED}, or {@code --enable-native-access=dev.shoal}
 * if the jar is on the module path.
 */
package dev.shoal;
