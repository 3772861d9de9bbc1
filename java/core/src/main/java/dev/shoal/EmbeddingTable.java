package dev.shoal;

import static dev.shoal.ShoalException.invalidArgument;
import static dev.shoal.Variable.toRowIds;
import static java.util.Objects.requireNonNull;

import dev.shoal.Handle.Lease;
import java.lang.foreign.Arena;
import java.lang.foreign.MemorySegment;

/**
 * Rows on the servers that are addressed by any 64-bit key, usable until their {@link Client} is
 * closed. Ids and data are as for a {@link Variable}. Updates are queued.
 */
public final class EmbeddingTable {
  /** A table's settings. */
  public static final class Options {
    private int dtype;
    private Initializer initializer = Initializer.constant(0);
    private int admitAfter;
    private int expireAfter;

    /** Sets the type of the elements: FLOAT32, the default, or FLOAT64. */
    public Options type(DataType type) {
      dtype = type.nativeValue;
      return this;
    }

    /** Sets the initial values of rows. The default is zeros. */
    public Options initializer(Initializer initializer) {
      this.initializer = requireNonNull(initializer, "initializer");
      return this;
    }

    /** Gives a key a row only once it has occurred {@code count} times in updates. */
    public Options admitAfter(int count) {
      admitAfter = requirePositive(count, "admitAfter");
      return this;
    }

    /** Forgets a key once {@code updateCount} updates of the table have not included it. */
    public Options expireAfter(int updateCount) {
      expireAfter = requirePositive(updateCount, "expireAfter");
      return this;
    }

    MemorySegment toStruct(Arena arena, int dimension) {
      return new Structs.Writer(Structs.EMBEDDING_TABLE_OPTIONS, arena)
          .setLong("struct_size", Structs.EMBEDDING_TABLE_OPTIONS.byteSize())
          .setInt("dimension", requirePositive(dimension, "dimension"))
          .setInt("dtype", dtype)
          .setInt("initializer", initializer.kind.ordinal())
          .setDouble("offset", initializer.offset)
          .setDouble("scale", initializer.scale)
          .setLong("seed", initializer.seed)
          .setInt("admit_after", admitAfter)
          .setInt("expire_after", expireAfter)
          .struct();
    }

    private static int requirePositive(int value, String name) {
      if (value < 1) {
        throw invalidArgument("%s is %d, and must be positive", name, value);
      }
      return value;
    }
  }

  private final Handle client;
  private final MemorySegment table;
  private final boolean created;
  private final String name;
  private final DataType type;
  private final int dimension;

  EmbeddingTable(
      Handle client, NativeClient.Found found, String name, DataType type, int dimension) {
    this.client = client;
    this.table = found.pointer();
    this.created = found.created();
    this.name = name;
    this.type = type;
    this.dimension = dimension;
  }

  public String name() {
    return name;
  }

  /** Returns whether the call that returned this object created the table, or found it. */
  public boolean created() {
    return created;
  }

  public DataType type() {
    return type;
  }

  public int dimension() {
    return dimension;
  }

  /** Returns the number of keys that have a row. */
  public long countRows() {
    try (Lease lease = client.acquire()) {
      return NativeEmbeddingTable.countRows(lease, table);
    }
  }

  /** Fills {@code out} with the rows of {@code ids}, and returns it. New keys get rows. */
  public <T> T gather(Object ids, T out) {
    return read(ids, out, true);
  }

  /** Like {@link #gather}, but adds no rows. */
  public <T> T lookup(Object ids, T out) {
    return read(ids, out, false);
  }

  /** Replaces the rows of {@code ids}, and admits them at once. */
  public void assign(Object ids, Object rows) {
    update(ids, rows, true);
  }

  /** Adds {@code rows} to the rows of {@code ids}. The rows of a repeated id accumulate. */
  public void scatterAdd(Object ids, Object rows) {
    update(ids, rows, false);
  }

  /** Applies an optimizer step to the rows of {@code ids}, on the servers. */
  public void step(Optimizer optimizer, Object ids, Object gradient) {
    Elements keys = toRowIds(ids);
    Elements data = checkType(Elements.readable(gradient, "gradient"));
    try (Lease lease = client.acquire()) {
      NativeEmbeddingTable.step(lease, table, optimizer, keys, data);
    }
  }

  private <T> T read(Object ids, T out, boolean inserts) {
    Elements keys = toRowIds(ids);
    Elements destination = checkType(Elements.writable(out, "out"));
    try (Lease lease = client.acquire()) {
      NativeEmbeddingTable.read(lease, table, inserts, keys, destination);
    }
    return out;
  }

  private void update(Object ids, Object rows, boolean isAssignment) {
    Elements keys = toRowIds(ids);
    Elements data = checkType(Elements.readable(rows, "rows"));
    try (Lease lease = client.acquire()) {
      NativeEmbeddingTable.update(lease, table, isAssignment, keys, data);
    }
  }

  private Elements checkType(Elements data) {
    if (data.requireTyped().type != type) {
      throw invalidArgument("table %s has type %s, not %s", name, type, data.type);
    }
    return data;
  }

  @Override
  public String toString() {
    return name + ": " + type + " rows of " + dimension;
  }
}
