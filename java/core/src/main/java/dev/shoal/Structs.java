package dev.shoal;

import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BYTE;
import static java.lang.foreign.ValueLayout.JAVA_DOUBLE;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import java.lang.foreign.Arena;
import java.lang.foreign.MemoryLayout;
import java.lang.foreign.MemorySegment;
import java.lang.foreign.StructLayout;
import java.util.ArrayList;
import java.util.List;

/**
 * The layouts of the structs in include/shoal, on a 64-bit platform. NativeAbiTest compares them
 * with the headers.
 */
final class Structs {
  /** Writes the fields of a struct by name. The lookup is too slow for per-step calls. */
  record Writer(StructLayout layout, MemorySegment struct) {
    /** Allocates a zeroed struct in {@code arena}. */
    Writer(StructLayout layout, Arena arena) {
      this(layout, arena.allocate(layout));
    }

    Writer setInt(String field, int value) {
      struct.set(JAVA_INT, offsetOf(layout, field), value);
      return this;
    }

    Writer setLong(String field, long value) {
      struct.set(JAVA_LONG, offsetOf(layout, field), value);
      return this;
    }

    Writer setDouble(String field, double value) {
      struct.set(JAVA_DOUBLE, offsetOf(layout, field), value);
      return this;
    }

    Writer setPointer(String field, MemorySegment value) {
      struct.set(ADDRESS, offsetOf(layout, field), value);
      return this;
    }

    Writer setStruct(String field, MemorySegment value) {
      MemorySegment.copy(value, 0, struct, offsetOf(layout, field), value.byteSize());
      return this;
    }
  }

  /** SHOAL_ERROR_BYTES_MAX. */
  private static final int ERROR_BYTES_MAX = 3072;

  static final StructLayout ERROR =
      defineStruct(
          "shoal_error",
          JAVA_INT.withName("code"),
          MemoryLayout.sequenceLayout(ERROR_BYTES_MAX + 1, JAVA_BYTE).withName("message"));

  static final StructLayout INTERRUPT =
      defineStruct("shoal_interrupt", ADDRESS.withName("check"), ADDRESS.withName("context"));

  static final StructLayout SERVER_OPTIONS =
      defineStruct(
          "shoal_server_options",
          JAVA_INT.withName("engine"),
          ADDRESS.withName("libtensorflow"),
          ADDRESS.withName("allow"),
          JAVA_LONG.withName("allow_count"),
          ADDRESS.withName("allow_dirs"),
          JAVA_LONG.withName("allow_dir_count"));

  static final StructLayout DRIVER_OPTIONS =
      defineStruct(
          "shoal_driver_options",
          JAVA_INT.withName("size"),
          JAVA_INT.withName("min_size"),
          ADDRESS.withName("listen"),
          ADDRESS.withName("secret"),
          ADDRESS.withName("directory"),
          JAVA_LONG.withName("heartbeat_timeout_ms"),
          JAVA_LONG.withName("timeout_ms"),
          JAVA_LONG.withName("start_timeout_ms"));

  static final StructLayout GROUP_OPTIONS =
      defineStruct(
          "shoal_group_options",
          ADDRESS.withName("driver"),
          ADDRESS.withName("secret"),
          ADDRESS.withName("role"),
          JAVA_INT.withName("task_index"),
          JAVA_INT.withName("attempt"),
          ADDRESS.withName("interface"),
          ADDRESS.withName("transport"),
          JAVA_LONG.withName("timeout_ms"),
          INTERRUPT.withName("interrupt"));

  static final StructLayout GROUP_CALL =
      defineStruct(
          "shoal_group_call",
          JAVA_INT.withName("kind"),
          JAVA_INT.withName("dtype"),
          JAVA_INT.withName("op"),
          JAVA_INT.withName("root"),
          ADDRESS.withName("in"),
          ADDRESS.withName("out"),
          JAVA_LONG.withName("count"),
          ADDRESS.withName("in_counts"),
          ADDRESS.withName("out_counts"),
          JAVA_LONG.withName("tag"),
          ADDRESS.withName("reducer"),
          ADDRESS.withName("states"));

  static final StructLayout OUTCOME =
      defineStruct(
          "shoal_outcome",
          JAVA_LONG.withName("epoch"),
          JAVA_INT.withName("rank"),
          JAVA_INT.withName("size"),
          ADDRESS.withName("members"),
          JAVA_INT.withName("lost_count"),
          ADDRESS.withName("lost"),
          JAVA_INT.withName("joined_count"),
          JAVA_INT.withName("source"),
          JAVA_LONG.withName("count"),
          ADDRESS.withName("bytes"));

  static final StructLayout STATE =
      defineStruct("shoal_state", ADDRESS.withName("data"), JAVA_LONG.withName("size_bytes"));

  static final StructLayout CLIENT_OPTIONS =
      defineStruct(
          "shoal_client_options",
          JAVA_LONG.withName("connect_timeout_ms"),
          JAVA_LONG.withName("timeout_ms"),
          INTERRUPT.withName("interrupt"));

  static final StructLayout ARRAY =
      defineStruct(
          "shoal_array",
          JAVA_INT.withName("dtype"),
          JAVA_INT.withName("rank"),
          ADDRESS.withName("dims"),
          ADDRESS.withName("data"),
          JAVA_LONG.withName("size_bytes"));

  static final StructLayout EMBEDDING_TABLE_OPTIONS =
      defineStruct(
          "shoal_embedding_table_options",
          JAVA_LONG.withName("struct_size"),
          JAVA_INT.withName("dimension"),
          JAVA_INT.withName("dtype"),
          JAVA_INT.withName("initializer"),
          JAVA_DOUBLE.withName("offset"),
          JAVA_DOUBLE.withName("scale"),
          JAVA_LONG.withName("seed"),
          JAVA_INT.withName("admit_after"),
          JAVA_INT.withName("expire_after"));

  static final StructLayout OPTIMIZER =
      defineStruct(
          "shoal_optimizer",
          JAVA_INT.withName("kind"),
          JAVA_DOUBLE.withName("learning_rate"),
          JAVA_DOUBLE.withName("epsilon"),
          JAVA_DOUBLE.withName("initial_accumulator"),
          JAVA_DOUBLE.withName("beta1"),
          JAVA_DOUBLE.withName("beta2"));

  private Structs() {}

  /** Returns the byte offset of {@code field} in {@code struct}. */
  static long offsetOf(StructLayout struct, String field) {
    return struct.byteOffset(MemoryLayout.PathElement.groupElement(field));
  }

  /** Returns a layout of {@code fields} with the padding that a C compiler inserts. */
  private static StructLayout defineStruct(String name, MemoryLayout... fields) {
    List<MemoryLayout> members = new ArrayList<>();
    long offset = 0;
    long alignment = 1;
    for (MemoryLayout field : fields) {
      offset += addPadding(members, offset, field.byteAlignment()) + field.byteSize();
      members.add(field);
      alignment = Math.max(alignment, field.byteAlignment());
    }
    addPadding(members, offset, alignment);
    return MemoryLayout.structLayout(members.toArray(new MemoryLayout[0])).withName(name);
  }

  /** Pads {@code members} from {@code offset} to {@code alignment}. Returns the bytes added. */
  private static long addPadding(List<MemoryLayout> members, long offset, long alignment) {
    long paddingBytes = Math.floorMod(-offset, alignment);
    if (paddingBytes > 0) {
      members.add(MemoryLayout.paddingLayout(paddingBytes));
    }
    return paddingBytes;
  }
}
