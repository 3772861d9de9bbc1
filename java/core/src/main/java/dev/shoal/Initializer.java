package dev.shoal;

/** The distribution of a new row of a table. Its values depend only on the seed and the key. */
public final class Initializer {
  /** In the order of shoal_initializer_kind. */
  enum Kind {
    CONSTANT,
    UNIFORM,
    NORMAL
  }

  final Kind kind;
  final double offset;
  final double scale;
  final long seed;

  private Initializer(Kind kind, double offset, double scale, long seed) {
    this.kind = kind;
    this.offset = offset;
    this.scale = scale;
    this.seed = seed;
  }

  public static Initializer constant(double value) {
    return new Initializer(Kind.CONSTANT, value, 0, 0);
  }

  public static Initializer uniform(double low, double high, long seed) {
    return new Initializer(Kind.UNIFORM, low, high - low, seed);
  }

  public static Initializer normal(double mean, double stddev, long seed) {
    return new Initializer(Kind.NORMAL, mean, stddev, seed);
  }
}
