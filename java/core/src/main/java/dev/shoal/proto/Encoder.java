package dev.shoal.proto;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.ByteArrayOutputStream;

/** Writes the fields of one protobuf message. */
final class Encoder {
  private static final int VARINT = 0;
  private static final int LENGTH_DELIMITED = 2;

  private final ByteArrayOutputStream bytes = new ByteArrayOutputStream();

  Encoder put(int fieldNumber, int value) {
    putVarint(fieldNumber << 3 | VARINT);
    putVarint(value);
    return this;
  }

  Encoder put(int fieldNumber, String value) {
    return put(fieldNumber, value.getBytes(UTF_8));
  }

  Encoder put(int fieldNumber, byte[] value) {
    putVarint(fieldNumber << 3 | LENGTH_DELIMITED);
    putVarint(value.length);
    bytes.writeBytes(value);
    return this;
  }

  Encoder putUnlessDefault(int fieldNumber, int value) {
    return value == 0 ? this : put(fieldNumber, value);
  }

  Encoder putUnlessDefault(int fieldNumber, String value) {
    return value.isEmpty() ? this : put(fieldNumber, value);
  }

  byte[] toByteArray() {
    return bytes.toByteArray();
  }

  private void putVarint(long value) {
    long remaining = value;
    for (; remaining >>> 7 != 0; remaining >>>= 7) {
      bytes.write((int) remaining | 0x80);
    }
    bytes.write((int) remaining);
  }
}
