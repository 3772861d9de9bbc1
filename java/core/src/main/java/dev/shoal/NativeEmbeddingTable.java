package dev.shoal;

import static dev.shoal.NativeClient.createOptimizer;
import static dev.shoal.NativeClient.createVector;
import static dev.shoal.NativeLibrary.allocateString;
import static dev.shoal.NativeLibrary.invoke;
import static dev.shoal.NativeLibrary.invokeChecked;
import static dev.shoal.NativeLibrary.link;
import static dev.shoal.NativeLibrary.linkFallible;
import static dev.shoal.Structs.EMBEDDING_TABLE_OPTIONS;
import static dev.shoal.Structs.offsetOf;
import static java.lang.foreign.ValueLayout.ADDRESS;
import static java.lang.foreign.ValueLayout.JAVA_BOOLEAN;
import static java.lang.foreign.ValueLayout.JAVA_INT;
import static java.lang.foreign.ValueLayout.JAVA_LONG;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;
import java.lang.invoke.MethodHandle;

/** Binds include/shoal/embedding_table.h. Each call takes a lease on the table's client. */
final class NativeEmbeddingTable {
  private static final MethodHandle SHOAL_CLIENT_EMBEDDING_TABLE =
      linkFallible(
          "shoal_client_embedding_table", ADDRESS, ADDRESS, ADDRESS, ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_GET_OPTIONS =
      link("shoal_embedding_table_get_options", ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_COUNT_ROWS =
      linkFallible("shoal_embedding_table_count_rows", ADDRESS, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_GATHER =
      linkFallible(
          "shoal_embedding_table_gather", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_LOOKUP =
      linkFallible(
          "shoal_embedding_table_lookup", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, JAVA_LONG, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_ASSIGN =
      linkFallible("shoal_embedding_table_assign", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_SCATTER_ADD =
      linkFallible(
          "shoal_embedding_table_scatter_add", ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);
  private static final MethodHandle SHOAL_EMBEDDING_TABLE_STEP =
      linkFallible(
          "shoal_embedding_table_step", ADDRESS, ADDRESS, ADDRESS, JAVA_LONG, ADDRESS, ADDRESS);

  private NativeEmbeddingTable() {}

  static NativeClient.Found findOrCreate(
      Lease client, Arena arena, String name, MemorySegment options) {
    MemorySegment nameString = allocateString(arena, name);
    MemorySegment out = arena.allocate(ADDRESS);
    MemorySegment created = arena.allocate(JAVA_BOOLEAN);
    invokeChecked(error ->
        (int)
            SHOAL_CLIENT_EMBEDDING_TABLE.invokeExact(
                client.pointer(), nameString, options, out, created, error));
    return new NativeClient.Found(out.get(ADDRESS, 0), created.get(JAVA_BOOLEAN, 0));
  }

  @SuppressWarnings("restricted")
  static DataType getType(MemorySegment table) {
    MemorySegment options =
        invoke(() -> (MemorySegment) SHOAL_EMBEDDING_TABLE_GET_OPTIONS.invokeExact(table));
    int dtype =
        options
            .reinterpret(EMBEDDING_TABLE_OPTIONS.byteSize())
            .get(JAVA_INT, offsetOf(EMBEDDING_TABLE_OPTIONS, "dtype"));
    return dtype == DataType.FLOAT64.nativeValue ? DataType.FLOAT64 : DataType.FLOAT32;
  }

  static long countRows(Lease client, MemorySegment table) {
    MemorySegment out = client.arena().allocateStruct(JAVA_LONG);
    invokeChecked(
        client.arena().error(),
        error -> (int) SHOAL_EMBEDDING_TABLE_COUNT_ROWS.invokeExact(table, out, error));
    return out.get(JAVA_LONG, 0);
  }

  static void read(Lease client, MemorySegment table, boolean inserts, Elements ids, Elements out) {
    MethodHandle function = inserts ? SHOAL_EMBEDDING_TABLE_GATHER : SHOAL_EMBEDDING_TABLE_LOOKUP;
    MemorySegment buffer = client.arena().prepareOutput(out);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error ->
            (int) function.invokeExact(table, idArray, ids.count(), buffer, out.sizeBytes, error));
    out.copyFromNative(buffer, out.sizeBytes);
  }

  static void update(
      Lease client, MemorySegment table, boolean isAssignment, Elements ids, Elements rows) {
    MethodHandle function =
        isAssignment ? SHOAL_EMBEDDING_TABLE_ASSIGN : SHOAL_EMBEDDING_TABLE_SCATTER_ADD;
    MemorySegment array = createVector(client.arena(), rows);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error -> (int) function.invokeExact(table, idArray, ids.count(), array, error));
  }

  static void step(
      Lease client, MemorySegment table, Optimizer optimizer, Elements ids, Elements gradient) {
    MemorySegment settings = createOptimizer(client.arena(), optimizer);
    MemorySegment array = createVector(client.arena(), gradient);
    MemorySegment idArray = client.arena().prepareInput(ids);
    invokeChecked(
        client.arena().error(),
        error ->
            (int)
                SHOAL_EMBEDDING_TABLE_STEP.invokeExact(
                    table, settings, idArray, ids.count(), array, error));
  }
}
