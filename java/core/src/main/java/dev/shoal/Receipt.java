package dev.shoal;

/** The result of {@link Group#receive}. */
public final class Receipt {
  private final int source;
  private final long sizeBytes;

  Receipt(int source, long sizeBytes) {
    this.source = source;
    this.sizeBytes = sizeBytes;
  }

  /** Returns the sender's rank. */
  public int source() {
    return source;
  }

  /** Returns the length of the message, which may be less than that of the receive buffer. */
  public long sizeBytes() {
    return sizeBytes;
  }
}
