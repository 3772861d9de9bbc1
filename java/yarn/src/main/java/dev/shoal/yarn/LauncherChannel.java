package dev.shoal.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.StringJoiner;
import java.util.function.Consumer;
import java.util.regex.Pattern;

/**
 * The pipes to the shoal command that started this JVM. Both sides write lines of space-separated
 * fields, of which only the last may contain spaces.
 */
final class LauncherChannel {
  private static final int LINE_CHARS_MAX = 2000;
  private static final Pattern STACK_FRAME = Pattern.compile("\n\t(at |\\.\\.\\. ).*");

  private final PrintStream out = System.out;

  /**
   * Starts a thread that calls {@code onLine} for each line of stdin, and then {@code onEnd}.
   * Redirects System.out to stderr, so that other output cannot corrupt the protocol.
   */
  LauncherChannel(Consumer<String> onLine, Runnable onEnd) {
    System.setOut(System.err);
    Thread reader = new Thread(() -> readLines(onLine, onEnd), "launcher-channel");
    reader.setDaemon(true);
    reader.start();
  }

  private static void readLines(Consumer<String> onLine, Runnable onEnd) {
    try (BufferedReader in = new BufferedReader(new InputStreamReader(System.in, UTF_8))) {
      for (String line = in.readLine(); line != null; line = in.readLine()) {
        onLine.accept(line);
      }
    } catch (IOException e) {
      e.printStackTrace();
    }
    onEnd.run();
  }

  /** Writes one line, without stack frames or control characters, and truncated in the middle. */
  void sendLine(Object... fields) {
    StringJoiner joiner = new StringJoiner(" ");
    for (Object field : fields) {
      joiner.add(String.valueOf(field));
    }
    String line =
        STACK_FRAME
            .matcher(joiner.toString())
            .replaceAll("")
            .replaceAll("[\\s\\p{Cntrl}]+", " ")
            .trim();
    if (line.length() > LINE_CHARS_MAX) {
      // YARN's diagnostics begin with the cause, and end with a container's stderr.
      int half = LINE_CHARS_MAX / 2;
      line = line.substring(0, half) + " ... " + line.substring(line.length() - half);
    }
    byte[] bytes = (line + "\n").getBytes(UTF_8);
    out.write(bytes, 0, bytes.length);
    out.flush();
  }

  static String describeFailure(Throwable failure) {
    String message = failure.getMessage();
    return message == null || failure instanceof LinkageError ? failure.toString() : message;
  }
}
