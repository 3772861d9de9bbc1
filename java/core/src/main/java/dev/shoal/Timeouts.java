package dev.shoal;

import static dev.shoal.ShoalException.invalidArgument;

import java.time.Duration;

/** Converts durations to libshoal's timeouts. */
final class Timeouts {
  private static final Duration MAX_TIMEOUT = Duration.ofDays(100 * 365);

  private Timeouts() {}

  /** Returns at least 1, because libshoal interprets 0 as the default timeout. */
  static long toMillis(Duration timeout) {
    if (!timeout.isPositive()) {
      throw invalidArgument("timeout is %s, expected a positive duration", timeout);
    }
    return Math.max((timeout.compareTo(MAX_TIMEOUT) < 0 ? timeout : MAX_TIMEOUT).toMillis(), 1);
  }
}
