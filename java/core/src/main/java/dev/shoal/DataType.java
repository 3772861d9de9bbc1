package dev.shoal;

import java.util.Locale;

/** The type of an element. */
public enum DataType {
  BOOL(10, 1),
  INT8(6, 1),
  INT16(5, 2),
  INT32(3, 4),
  INT64(9, 8),
  UINT8(4, 1),
  UINT16(17, 2),
  UINT32(22, 4),
  UINT64(23, 8),
  FLOAT16(19, 2),
  BFLOAT16(14, 2),
  FLOAT32(1, 4),
  FLOAT64(2, 8),
  COMPLEX64(8, 8),
  COMPLEX128(18, 16);

  /** The {@code shoal_dtype}. */
  final int nativeValue;

  private final int sizeBytes;

  DataType(int nativeValue, int sizeBytes) {
    this.nativeValue = nativeValue;
    this.sizeBytes = sizeBytes;
  }

  public int sizeBytes() {
    return sizeBytes;
  }

  /**
   * Reinterprets an array or a buffer as this type, as in {@code BFLOAT16.of(shorts)} or {@code
   * FLOAT32.of(byteBuffer)}. The result shares its memory, and captures a buffer's current position
   * and limit.
   *
   * @param data bytes, or elements as wide as this type or, for a complex type, as its components
   */
  public Elements of(Object data) {
    return Elements.readable(data, "data").reinterpretAs(this);
  }

  /** Returns the size of a complex type's real part, or of any other type's element. */
  int componentBytes() {
    return this == COMPLEX64 || this == COMPLEX128 ? sizeBytes / 2 : sizeBytes;
  }

  @Override
  public String toString() {
    return name().toLowerCase(Locale.ROOT);
  }
}
