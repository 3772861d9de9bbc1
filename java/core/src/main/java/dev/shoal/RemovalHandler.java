package dev.shoal;

/**
 * Reports an uncaught removal from the job in one line, without a stack trace.
 *
 * <p>A task that the job no longer needs, such as a replacement that is still waiting when the work
 * ends, gets {@code CANCELLED}. That is no failure, and the job ignores its exit status.
 */
record RemovalHandler(Thread.UncaughtExceptionHandler previous)
    implements Thread.UncaughtExceptionHandler {
  /** The end of each status with which the driver removes a task. */
  private static final String REMOVAL_SUFFIX = "this task is no longer needed";

  /** The status of a spare that is still waiting when the job ends, which is not reported. */
  private static final String UNUSED_SPARE_MESSAGE =
      "this spare was not used, and " + REMOVAL_SUFFIX;

  /** If {@code exception} is a removal, wraps the current thread's handler. */
  static void installIfRemoval(ShoalException exception) {
    Thread thread = Thread.currentThread();
    if (isRemoval(exception) && !(thread.getUncaughtExceptionHandler() instanceof RemovalHandler)) {
      thread.setUncaughtExceptionHandler(new RemovalHandler(thread.getUncaughtExceptionHandler()));
    }
  }

  private static boolean isRemoval(Throwable throwable) {
    return throwable instanceof ShoalException exception
        && exception.code() == Code.CANCELLED
        && exception.getMessage().endsWith(REMOVAL_SUFFIX);
  }

  @Override
  public void uncaughtException(Thread thread, Throwable throwable) {
    if (!isRemoval(throwable)) {
      previous.uncaughtException(thread, throwable);
    } else if (!throwable.getMessage().endsWith(UNUSED_SPARE_MESSAGE)) {
      System.err.println("shoal: " + throwable.getMessage());
    }
  }
}
