package dev.shoal.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileNotFoundException;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.util.Arrays;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FSDataOutputStream;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.io.IOUtils;
import org.apache.hadoop.yarn.api.records.ApplicationAttemptId;
import org.apache.hadoop.yarn.api.records.ContainerId;
import org.apache.hadoop.yarn.conf.YarnConfiguration;

/**
 * Keeps the driver's record and event log in the staging directory, for the next ApplicationMaster.
 * A term is the number of an application attempt. Its records alternate between the files TERM.0
 * and TERM.1, and its events are in TERM.events. src/driver/record/store.h explains the fencing.
 *
 * <p>Use an instance on one thread only.
 */
final class RecordStore {
  private static final String EVENTS_SUFFIX = ".events";
  private static final String SAMPLE_EVENT = "\"event\":\"sample\"";
  private static final int COPY_BUFFER_BYTES = 1 << 16;

  private final FileSystem fileSystem;
  private final Path directory;
  private final int term;
  private long writeCount;
  private FSDataOutputStream events;
  private long eventLogOffset;

  RecordStore(Configuration conf) throws IOException {
    ApplicationAttemptId attempt =
        ContainerId.fromString(System.getenv("CONTAINER_ID")).getApplicationAttemptId();
    StagingDirectory staging = new StagingDirectory(conf, attempt.getApplicationId());
    fileSystem = staging.getFileSystem();
    directory = new Path(staging.getPath(), "driver-record");
    term = attempt.getAttemptId();
  }

  /**
   * Claims this attempt's term, and copies what earlier ones stored. Arguments: a local directory
   * for the records, and the path of the event log. The line "claimed" signals success.
   */
  static void runProgram(String[] arguments) {
    LauncherChannel launcher = new LauncherChannel(line -> {}, () -> Runtime.getRuntime().halt(1));
    try {
      Configuration.addDefaultResource(Submission.SITE_FILE);
      new RecordStore(new YarnConfiguration())
          .claim(new File(arguments[0]), new File(arguments[1]));
      launcher.sendLine("claimed");
    } catch (IOException | RuntimeException | LinkageError e) {
      e.printStackTrace();
    } finally {
      Runtime.getRuntime().halt(0);
    }
  }

  private Path getPath(int fileTerm, String suffix) {
    return new Path(directory, fileTerm + suffix);
  }

  private void claim(File recordDirectory, File eventLog) throws IOException {
    fileSystem.create(getPath(term, ".0"), true).close();
    Files.createDirectories(recordDirectory.toPath());
    for (int earlier = 1; earlier < term; earlier++) {
      for (String suffix : new String[] {".0", ".1"}) {
        download(getPath(earlier, suffix), new File(recordDirectory, earlier + suffix));
      }
      download(getPath(earlier, EVENTS_SUFFIX), eventLog);
    }
  }

  /** Appends {@code source} to {@code target}, unless it does not exist. */
  private void download(Path source, File target) throws IOException {
    if (fileSystem.exists(source)) {
      try (InputStream in = fileSystem.open(source);
          OutputStream out = new FileOutputStream(target, true)) {
        IOUtils.copyBytes(in, out, COPY_BUFFER_BYTES, false);
      }
    }
  }

  /**
   * Stores the local file {@code record}, or discards all records if that is null or cannot be
   * stored. Returns the reply for the launcher.
   */
  String write(File record) {
    try {
      if (hasHigherTerm(fileSystem.listStatus(directory))) {
        return "superseded";
      }
      String failure = record != null ? upload(record) : "it cannot be written in the container";
      if (failure != null) {
        // Empty files keep the claim, but need no space.
        fileSystem.create(getPath(term, ".0"), true).close();
        fileSystem.create(getPath(term, ".1"), true).close();
      }
      FileStatus[] files = fileSystem.listStatus(directory);
      if (hasHigherTerm(files)) {
        return "superseded";
      }
      for (FileStatus file : files) {
        if (parseTerm(file) < term && !file.getPath().getName().endsWith(EVENTS_SUFFIX)) {
          fileSystem.delete(file.getPath(), false);
        }
      }
      return failure == null ? "written" : "discarded " + failure;
    } catch (IOException | RuntimeException e) {
      return "failed " + LauncherChannel.describeFailure(e);
    }
  }

  private boolean hasHigherTerm(FileStatus[] files) {
    return Arrays.stream(files).anyMatch(file -> parseTerm(file) > term);
  }

  private static int parseTerm(FileStatus file) {
    return Integer.parseInt(file.getPath().getName().split("\\.")[0]);
  }

  /** Returns null on success, and otherwise the cause of the failure. */
  private String upload(File record) {
    try (FSDataOutputStream out = fileSystem.create(getPath(term, "." + writeCount++ % 2), true)) {
      Files.copy(record.toPath(), out);
      out.hsync();
      return null;
    } catch (IOException e) {
      return LauncherChannel.describeFailure(e);
    }
  }

  /** Skips the first {@code size} bytes of the event log, which earlier attempts have stored. */
  void skipEvents(long size) {
    eventLogOffset = size;
  }

  /** Uploads the lines that were added to {@code eventLog}, except for throughput samples. */
  void uploadEvents(File eventLog) throws IOException {
    byte[] added;
    try (RandomAccessFile in = new RandomAccessFile(eventLog, "r")) {
      eventLogOffset = in.length() < eventLogOffset ? 0 : eventLogOffset; // It was rotated.
      added = new byte[(int) (in.length() - eventLogOffset)];
      in.seek(eventLogOffset);
      in.readFully(added);
    } catch (FileNotFoundException e) {
      return;
    }
    int length = added.length;
    while (length > 0 && added[length - 1] != '\n') {
      length--;
    }
    eventLogOffset += length;
    StringBuilder kept = new StringBuilder();
    for (String line : new String(added, 0, length, UTF_8).split("\n")) {
      if (!line.isEmpty() && !line.contains(SAMPLE_EVENT)) {
        kept.append(line).append('\n');
      }
    }
    if (kept.length() > 0) {
      if (events == null) {
        events = fileSystem.create(getPath(term, EVENTS_SUFFIX), true);
      }
      events.write(kept.toString().getBytes(UTF_8));
      events.hsync();
    }
  }
}
