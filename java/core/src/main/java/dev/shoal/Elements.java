package dev.shoal;

import static dev.shoal.ShoalException.invalidArgument;
import static java.lang.foreign.ValueLayout.JAVA_BOOLEAN;

import java.lang.foreign.MemorySegment;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.CharBuffer;
import java.nio.DoubleBuffer;
import java.nio.FloatBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.ShortBuffer;

/** A range of an array or a buffer, with its element type. See {@link DataType#of}. */
public final class Elements {
  /** The range, or null for a boolean[], which a MemorySegment cannot wrap. */
  private final MemorySegment segment;

  /** The array if {@link #segment} is null. */
  private final boolean[] booleans;

  final long sizeBytes;
  final DataType type;

  /** The byte order of a ByteBuffer that has not been given a type; otherwise null. */
  private final ByteOrder untypedOrder;

  private Elements(MemorySegment segment, DataType type, ByteOrder untypedOrder) {
    this.segment = segment;
    this.booleans = null;
    // Negative only if another thread moved a buffer's position and limit while they were read.
    this.sizeBytes = Math.max(segment.byteSize(), 0);
    this.type = type;
    this.untypedOrder = untypedOrder;
  }

  private Elements(boolean[] booleans) {
    this.segment = null;
    this.booleans = booleans;
    this.sizeBytes = booleans.length;
    this.type = DataType.BOOL;
    this.untypedOrder = null;
  }

  /** Validates and wraps an input argument. {@code name} identifies it in error messages. */
  static Elements readable(Object data, String name) {
    return switch (data) {
      case Elements elements -> elements;
      case Buffer buffer -> ofBuffer(buffer, name);
      case float[] array -> new Elements(MemorySegment.ofArray(array), DataType.FLOAT32, null);
      case double[] array -> new Elements(MemorySegment.ofArray(array), DataType.FLOAT64, null);
      case long[] array -> new Elements(MemorySegment.ofArray(array), DataType.INT64, null);
      case int[] array -> new Elements(MemorySegment.ofArray(array), DataType.INT32, null);
      case short[] array -> new Elements(MemorySegment.ofArray(array), DataType.INT16, null);
      case char[] array -> new Elements(MemorySegment.ofArray(array), DataType.UINT16, null);
      case byte[] array -> new Elements(MemorySegment.ofArray(array), DataType.INT8, null);
      case boolean[] array -> new Elements(array);
      case null, default ->
          throw invalidArgument(
              "%s is %s, expected a one-dimensional primitive array or a java.nio buffer",
              name, data == null ? "null" : "a " + data.getClass().getSimpleName());
    };
  }

  /** Like {@link #readable}, for an argument that the call writes to. */
  static Elements writable(Object data, String name) {
    Elements elements = readable(data, name);
    if (elements.isDirect() && elements.segment.isReadOnly()) {
      throw invalidArgument("%s is a read-only buffer, but this call writes to it", name);
    }
    return elements;
  }

  private static Elements ofBuffer(Buffer buffer, String name) {
    return switch (buffer) {
      case FloatBuffer view -> ofBuffer(view, DataType.FLOAT32, view.order(), name);
      case DoubleBuffer view -> ofBuffer(view, DataType.FLOAT64, view.order(), name);
      case LongBuffer view -> ofBuffer(view, DataType.INT64, view.order(), name);
      case IntBuffer view -> ofBuffer(view, DataType.INT32, view.order(), name);
      case ShortBuffer view -> ofBuffer(view, DataType.INT16, view.order(), name);
      case CharBuffer view -> ofBuffer(view, DataType.UINT16, view.order(), name);
      case ByteBuffer bytes -> ofBuffer(bytes, DataType.UINT8, bytes.order(), name);
    };
  }

  private static Elements ofBuffer(Buffer buffer, DataType type, ByteOrder order, String name) {
    if (!buffer.isDirect() && !buffer.hasArray()) {
      throw invalidArgument("%s is a heap buffer without an accessible array", name);
    }
    checkByteOrder(type, order, name);
    ByteOrder untypedOrder = buffer instanceof ByteBuffer ? order : null;
    return new Elements(MemorySegment.ofBuffer(buffer), type, untypedOrder);
  }

  private static void checkByteOrder(DataType type, ByteOrder order, String name) {
    if (type.sizeBytes() > 1 && order != ByteOrder.nativeOrder()) {
      throw invalidArgument(
          "%s is %s; call order(ByteOrder.nativeOrder()) on its ByteBuffer before filling it",
          name, order);
    }
  }

  /** Returns the same memory with another element type. See {@link DataType#of} for the rules. */
  Elements reinterpretAs(DataType newType) {
    boolean isCompatible =
        newType == type
            || (type != DataType.BOOL
                && (type.sizeBytes() == 1 || type.componentBytes() == newType.componentBytes()));
    if (!isCompatible || sizeBytes % newType.sizeBytes() != 0) {
      throw invalidArgument("cannot reinterpret %s as %s", this, newType);
    }
    if (untypedOrder != null) {
      checkByteOrder(newType, untypedOrder, "data");
    }
    return segment == null ? this : new Elements(segment, newType, null);
  }

  /** Rejects an untyped ByteBuffer, on whose raw bytes arithmetic is rarely intended. */
  Elements requireTyped() {
    if (untypedOrder != null) {
      throw invalidArgument(
          "a ByteBuffer has no element type; pass a view such as asFloatBuffer(), "
              + "or name the type as in DataType.UINT8.of(buffer)");
    }
    return this;
  }

  boolean isDirect() {
    return segment != null && segment.isNative();
  }

  /** Returns the memory of a direct buffer. */
  MemorySegment directSegment() {
    // The linker checks the segments in an argument list, but not those stored in a struct.
    if (!segment.scope().isAlive()) {
      throw invalidArgument("the buffer's memory belongs to an Arena that is closed");
    }
    return segment;
  }

  /** Copies the elements to {@code destination}, unless they are direct and used in place. */
  void copyToNative(MemorySegment destination) {
    if (segment == null) {
      for (int i = 0; i < booleans.length; i++) {
        destination.set(JAVA_BOOLEAN, i, booleans[i]);
      }
    } else if (!segment.isNative()) {
      MemorySegment.copy(segment, 0, destination, 0, sizeBytes);
    }
  }

  /** Copies {@code byteCount} bytes from {@code source}, unless the elements are direct. */
  void copyFromNative(MemorySegment source, long byteCount) {
    if (segment == null) {
      for (int i = 0, count = (int) byteCount; i < count; i++) {
        booleans[i] = source.get(JAVA_BOOLEAN, i);
      }
    } else if (!segment.isNative()) {
      MemorySegment.copy(source, 0, segment, 0, byteCount);
    }
  }

  long count() {
    return sizeBytes / type.sizeBytes();
  }

  @Override
  public String toString() {
    return count() + " elements of " + type;
  }
}
