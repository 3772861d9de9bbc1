package dev.shoal.yarn;

import static java.util.concurrent.TimeUnit.MILLISECONDS;

import java.io.File;
import java.io.IOException;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import org.apache.hadoop.conf.Configuration;

/** Runs a {@link RecordStore} on its own thread, so that no ResourceManager call delays a write. */
final class RecordWriter {
  private static final long EVENT_UPLOAD_INTERVAL_MS = 500;

  private final ScheduledExecutorService executor = Executors.newSingleThreadScheduledExecutor();
  private final RecordStore store;
  private final LauncherChannel launcher;
  private boolean isClosed; // Guarded by store.

  /** The first {@code storedEventBytes} of {@code eventLog} are from earlier attempts. */
  RecordWriter(Configuration conf, LauncherChannel launcher, File eventLog, long storedEventBytes)
      throws IOException {
    this.launcher = launcher;
    store = new RecordStore(conf);
    store.skipEvents(storedEventBytes);
    executor.scheduleWithFixedDelay(
        () -> uploadEvents(eventLog), 0, EVENT_UPLOAD_INTERVAL_MS, MILLISECONDS);
  }

  /** Stores the local file {@code path}, or discards the records if it is empty, and replies. */
  void write(String path) {
    executor.execute(
        () -> launcher.sendLine("record", store.write(path.isEmpty() ? null : new File(path))));
  }

  private void uploadEvents(File eventLog) {
    synchronized (store) {
      try {
        if (!isClosed) {
          store.uploadEvents(eventLog);
        }
      } catch (IOException e) {
        isClosed = true;
        launcher.sendLine(
            "warning", "cannot keep the event log:", LauncherChannel.describeFailure(e));
      }
    }
  }

  /** Stops the uploads, which would create the staging directory again after it is deleted. */
  void close() {
    synchronized (store) {
      isClosed = true;
    }
  }
}
