package dev.shoal.yarn;

import static dev.shoal.yarn.Settings.overrideDefault;
import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static java.util.concurrent.TimeUnit.NANOSECONDS;

import java.io.EOFException;
import java.io.IOException;
import java.net.SocketException;
import java.net.SocketTimeoutException;
import java.net.UnknownHostException;
import java.util.Arrays;
import java.util.concurrent.CountDownLatch;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.CommonConfigurationKeysPublic;
import org.apache.hadoop.ipc.RetriableException;
import org.apache.hadoop.ipc.StandbyException;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationReport;
import org.apache.hadoop.yarn.api.records.FinalApplicationStatus;
import org.apache.hadoop.yarn.api.records.YarnApplicationState;
import org.apache.hadoop.yarn.client.api.YarnClient;
import org.apache.hadoop.yarn.client.api.YarnClientApplication;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.ApplicationNotFoundException;
import org.apache.hadoop.yarn.exceptions.YarnException;

/**
 * Performs one ResourceManager operation for a job's owner: {@code submit KEY=VALUE...}, {@code
 * status ID} or {@code kill ID}. The YARN backend in src/launch parses the output.
 */
final class Client {
  private static final long POLL_INTERVAL_MS = 25;
  private static final long QUEUE_WARNING_DELAY_MS = 5000;
  private static final long SLOW_START_WARNING_DELAY_MS = 30_000;
  private static final long SLOW_POLL_INTERVAL_MS = 1000;
  private static final int CONNECT_TIMEOUT_MS = 10_000;

  private final CountDownLatch cancellation = new CountDownLatch(1);
  private final LauncherChannel launcher = new LauncherChannel(line -> {}, cancellation::countDown);
  private final Configuration conf = new YarnConfiguration();

  /** An idempotent call to the ResourceManager. */
  private interface RemoteCall<T> {
    T call() throws IOException, YarnException;
  }

  private Client() {}

  /** Reports the result as lines on stdout. The launcher ignores the exit status. */
  static void runProgram(String[] arguments) {
    Client client = new Client();
    try {
      client.run(arguments);
    } catch (InterruptedException e) {
      client.launcher.sendLine("stopped", e.getMessage());
    } catch (IOException | YarnException | RuntimeException | LinkageError e) {
      client.launcher.sendLine("error", LauncherChannel.describeFailure(e));
    } finally {
      Runtime.getRuntime().halt(0);
    }
  }

  private void run(String... arguments) throws IOException, YarnException, InterruptedException {
    if ("submit".equals(arguments[0])) {
      Submission job = new Submission(Arrays.asList(arguments).subList(1, arguments.length));
      submit(connect(job.needsGpus()), job);
      return;
    }
    YarnClient yarn = connect(false);
    ApplicationId id = ApplicationId.fromString(arguments[1]);
    try {
      if ("kill".equals(arguments[0])) {
        yarn.killApplication(id, "the job was stopped");
      }
      sendStatus(yarn.getApplicationReport(id));
    } catch (ApplicationNotFoundException e) {
      launcher.sendLine("not-found");
    }
  }

  private YarnClient connect(boolean needsGpus) {
    // By default Hadoop retries the connection silently for 15 minutes.
    Configuration clientConf = new YarnConfiguration(conf);
    overrideDefault(
        clientConf, YarnConfiguration.RESOURCEMANAGER_CONNECT_MAX_WAIT_MS, CONNECT_TIMEOUT_MS);
    overrideDefault(
        clientConf,
        YarnConfiguration.RESOURCEMANAGER_CONNECT_RETRY_INTERVAL_MS,
        SLOW_POLL_INTERVAL_MS);
    overrideDefault(
        clientConf,
        YarnConfiguration.YARN_CLIENT_APPLICATION_CLIENT_PROTOCOL_POLL_INTERVAL_MS,
        POLL_INTERVAL_MS);
    Settings.disableIpcRetries(clientConf);
    overrideDefault(
        clientConf,
        CommonConfigurationKeysPublic.IPC_CLIENT_CONNECT_TIMEOUT_KEY,
        CONNECT_TIMEOUT_MS / 2);
    clientConf.setBoolean(YarnConfiguration.YARN_CLIENT_LOAD_RESOURCETYPES_FROM_SERVER, needsGpus);
    YarnClient yarn = YarnClient.createYarnClient();
    yarn.init(clientConf);
    yarn.start();
    return yarn;
  }

  /**
   * Submits the job. Unless its driver starts, kills the application and deletes the staged files.
   */
  private void submit(YarnClient yarn, Submission job)
      throws IOException, YarnException, InterruptedException {
    YarnClientApplication application = yarn.createApplication();
    job.checkClusterCapacity(
        yarn, application.getNewApplicationResponse().getMaximumResourceCapability());
    ApplicationId id = application.getNewApplicationResponse().getApplicationId();
    StagingDirectory staging = new StagingDirectory(conf, id);
    boolean isSubmitted = false;
    try {
      job.prepare(
          application.getApplicationSubmissionContext(),
          conf,
          staging,
          () -> sleepUnlessCancelled(0));
      sleepUnlessCancelled(0);
      job.applyMasterLabel(yarn, application.getApplicationSubmissionContext());
      retryDuringFailover(
          () -> yarn.submitApplication(application.getApplicationSubmissionContext()));
      isSubmitted = true;
      launcher.sendLine("submitted", id);
      sendAddresses(awaitDriver(yarn, id, job.getStartTimeoutMs()));
    } catch (IOException | YarnException | InterruptedException | RuntimeException e) {
      if (isSubmitted) {
        killApplication(yarn, id, LauncherChannel.describeFailure(e));
      }
      staging.delete(launcher);
      throw e;
    }
  }

  /** Only warns if it fails, so that the caller still deletes the staged files. */
  private void killApplication(YarnClient yarn, ApplicationId id, String reason) {
    try {
      yarn.killApplication(id, reason);
    } catch (IOException | YarnException e) {
      launcher.sendLine(
          "warning",
          "cannot kill " + id + ", which will fail without its staged files:",
          LauncherChannel.describeFailure(e));
    }
  }

  /**
   * Repeats {@code call} while the ResourceManager is unreachable, for as long as other Hadoop
   * clients would. Unlike Hadoop's own retries, these are announced and can be cancelled.
   */
  private <T> T retryDuringFailover(RemoteCall<T> call)
      throws IOException, YarnException, InterruptedException {
    long timeoutMs =
        conf.getLong(
            YarnConfiguration.RESOURCEMANAGER_CONNECT_MAX_WAIT_MS,
            YarnConfiguration.DEFAULT_RESOURCEMANAGER_CONNECT_MAX_WAIT_MS);
    long startNs = System.nanoTime();
    for (boolean isFirstAttempt = true; ; isFirstAttempt = false) {
      try {
        return call.call();
      } catch (IOException e) {
        long waitedMs = NANOSECONDS.toMillis(System.nanoTime() - startNs);
        if (!isConnectionFailure(e) || (timeoutMs >= 0 && waitedMs >= timeoutMs)) {
          throw e;
        }
        if (isFirstAttempt) {
          launcher.sendLine(
              "notice", "waiting for the ResourceManager:", LauncherChannel.describeFailure(e));
        }
      }
      sleepUnlessCancelled(SLOW_POLL_INTERVAL_MS);
    }
  }

  private static boolean isConnectionFailure(Throwable failure) {
    return failure != null
        && (failure instanceof SocketException
            || failure instanceof SocketTimeoutException
            || failure instanceof EOFException
            || failure instanceof UnknownHostException
            || failure instanceof StandbyException
            || failure instanceof RetriableException
            // Java 8 reports a connection reset as a plain IOException.
            || String.valueOf(failure.getMessage()).contains("Connection reset")
            || isConnectionFailure(failure.getCause()));
  }

  /** Sleeps, and throws InterruptedException if the launcher has cancelled the submission. */
  private void sleepUnlessCancelled(long milliseconds) throws InterruptedException {
    if (cancellation.await(milliseconds, MILLISECONDS)) {
      throw new InterruptedException("the job was stopped");
    }
  }

  private ApplicationReport awaitDriver(YarnClient yarn, ApplicationId id, long timeoutMs)
      throws IOException, YarnException, InterruptedException {
    long startNs = System.nanoTime();
    boolean hasWarnedQueued = false;
    boolean hasWarnedSlow = false;
    long queuedMs = 0;
    while (true) {
      ApplicationReport report = retryDuringFailover(() -> yarn.getApplicationReport(id));
      if (report.getRpcPort() > 0) {
        return report;
      }
      String diagnostics = report.getDiagnostics();
      if (report.getFinalApplicationStatus() == FinalApplicationStatus.KILLED) {
        throw new InterruptedException(diagnostics);
      }
      if (hasEnded(report)) {
        throw new IOException(id + " ended before its driver started: " + diagnostics);
      }
      long waitedMs = NANOSECONDS.toMillis(System.nanoTime() - startNs);
      boolean isQueued =
          report.getYarnApplicationState() == YarnApplicationState.ACCEPTED
              && report.getApplicationResourceUsageReport().getNumUsedContainers() <= 0;
      if (isQueued && waitedMs >= timeoutMs) {
        throw new IOException(
            "no resources for the ApplicationMaster after "
                + timeoutMs
                + " ms (--start-timeout): "
                + diagnostics);
      }
      if (isQueued && waitedMs >= QUEUE_WARNING_DELAY_MS && !hasWarnedQueued) {
        hasWarnedQueued = true;
        launcher.sendLine(
            "notice", "waiting for resources for the ApplicationMaster:", diagnostics);
      }
      queuedMs = isQueued ? waitedMs : queuedMs;
      if (waitedMs - queuedMs >= SLOW_START_WARNING_DELAY_MS && !hasWarnedSlow) {
        hasWarnedSlow = true;
        launcher.sendLine(
            "notice", "the ApplicationMaster is slow to start; see 'yarn logs':", diagnostics);
      }
      sleepUnlessCancelled(
          hasWarnedSlow || (isQueued && hasWarnedQueued)
              ? SLOW_POLL_INTERVAL_MS
              : POLL_INTERVAL_MS);
    }
  }

  private static boolean hasEnded(ApplicationReport report) {
    return report.getFinalApplicationStatus() != FinalApplicationStatus.UNDEFINED;
  }

  /** {@link ApplicationMaster} documents what the report's host and RPC port hold. */
  private void sendAddresses(ApplicationReport report) {
    launcher.sendLine("running", report.getHost(), report.getRpcPort(), report.getTrackingUrl());
  }

  private void sendStatus(ApplicationReport report) throws IOException {
    if (hasEnded(report)) {
      // An ApplicationMaster that was killed could not delete the staged files itself.
      new StagingDirectory(conf, report.getApplicationId()).delete(launcher);
      launcher.sendLine("ended", report.getFinalApplicationStatus(), report.getDiagnostics());
    } else if (report.getRpcPort() > 0) {
      sendAddresses(report);
    } else {
      launcher.sendLine("pending", report.getDiagnostics());
    }
  }
}
