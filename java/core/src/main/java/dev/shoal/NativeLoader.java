package dev.shoal;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.InputStream;
import java.lang.foreign.SymbolLookup;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;

/** Extracts the jar's native libraries to a private directory, loads them and deletes the files. */
final class NativeLoader {
  private static final String LIBRARY_NAME = "libshoal.so";
  private static final String PLATFORM =
      System.getProperty("os.name") + "-" + System.getProperty("os.arch");

  /** Tried in order, because hardened hosts mount the temporary directory noexec. */
  private static final List<String> DIRECTORY_PROPERTIES =
      List.of("java.io.tmpdir", "user.dir", "user.home");

  private NativeLoader() {}

  /** Loads libshoal and returns its symbols, or throws UnsatisfiedLinkError with every cause. */
  static SymbolLookup loadLibrary() {
    if (NativeLoader.class.getResource(resourcePath(LIBRARY_NAME)) == null) {
      throw new UnsatisfiedLinkError("this Shoal jar has no native code for " + PLATFORM);
    }
    StringBuilder message = new StringBuilder("cannot load Shoal's native code");
    for (String property : DIRECTORY_PROPERTIES) {
      try {
        extractAndLoad(Path.of(System.getProperty(property)).toAbsolutePath());
        return SymbolLookup.loaderLookup();
      } catch (IOException | UnsatisfiedLinkError e) {
        message.append("\n  from ").append(property).append(": ").append(e);
      }
    }
    throw new UnsatisfiedLinkError(message.toString());
  }

  @SuppressWarnings("restricted")
  private static void extractAndLoad(Path parent) throws IOException {
    List<String> names = listLibraries();
    Path directory = Files.createTempDirectory(parent, "shoal-");
    try {
      for (String name : names) {
        try (InputStream in = openResource(name)) {
          Files.copy(in, directory.resolve(name));
        }
      }
      // Unlike SymbolLookup.libraryLookup, System.load reports why dlopen failed. The library's
      // RPATH is $ORIGIN, so its dependencies come from the same directory.
      System.load(directory.resolve(LIBRARY_NAME).toString());
    } finally {
      // Failures are ignored: NFS may refuse while the files are mapped.
      names.forEach(name -> directory.resolve(name).toFile().delete());
      directory.toFile().delete();
    }
  }

  /** Returns the file names of libshoal's dependencies and of libshoal itself. */
  private static List<String> listLibraries() throws IOException {
    try (InputStream in = openResource("libraries.txt")) {
      List<String> names = new ArrayList<>(new String(in.readAllBytes(), UTF_8).lines().toList());
      names.add(LIBRARY_NAME);
      return names;
    }
  }

  private static InputStream openResource(String name) throws IOException {
    InputStream in = NativeLoader.class.getResourceAsStream(resourcePath(name));
    if (in == null) {
      throw new IOException("the jar does not contain " + resourcePath(name));
    }
    return in;
  }

  private static String resourcePath(String name) {
    return "/dev/shoal/native/" + PLATFORM + "/" + name;
  }
}
