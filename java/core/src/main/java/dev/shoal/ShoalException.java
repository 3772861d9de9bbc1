package dev.shoal;

import java.util.Locale;
import java.util.Optional;

/** Thrown when a call fails. */
public final class ShoalException extends RuntimeException {
  private static final long serialVersionUID = 1L;

  private final Code code;
  private final transient Outcome outcome;

  /** {@code outcome} may be null. */
  ShoalException(Code code, String message, Outcome outcome) {
    super(code + ": " + message);
    this.code = code;
    this.outcome = outcome;
    RemovalHandler.installIfRemoval(this);
  }

  static ShoalException invalidArgument(String format, Object... arguments) {
    return new ShoalException(
        Code.INVALID_ARGUMENT, String.format(Locale.ROOT, format, arguments), null);
  }

  public Code code() {
    return code;
  }

  /** Returns the view after a failed collective. For {@code ABORTED} it lists the lost members. */
  public Optional<Outcome> outcome() {
    return Optional.ofNullable(outcome);
  }
}
