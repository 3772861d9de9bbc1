package dev.shoal;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.IOException;
import java.net.URL;
import java.net.URLClassLoader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.jar.Attributes;
import java.util.jar.JarOutputStream;
import java.util.jar.Manifest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

class NativeLoaderTest {
  private static final String[] LIBRARIES = {
    "shoal", "nghttp2", "uv", "protobuf-c", "jansson", "isal"
  };

  /** Loads the native code on an interrupted thread, and prints the memory mappings. */
  static final class PrintMaps {
    public static void main(String[] arguments) throws IOException {
      Thread.currentThread().interrupt();
      new Group().close();
      assertTrue(Thread.interrupted());
      Files.copy(Path.of("/proc/self/maps"), System.out);
    }
  }

  /** Loads the native code, and prints nothing. */
  static final class OpenGroup {
    public static void main(String[] arguments) {
      new Group().close();
    }
  }

  private static URL getLocation(Class<?> type) {
    return type.getProtectionDomain().getCodeSource().getLocation();
  }

  private static void assertLoadsFrom(Path expected, Path temporaryDirectory, Path workingDirectory)
      throws Exception {
    ProcessBuilder program =
        new ProcessBuilder(
            Subprocesses.createJavaCommand(
                "-Djava.io.tmpdir=" + temporaryDirectory, PrintMaps.class.getName()));
    String maps = Subprocesses.run(program.directory(workingDirectory.toFile()));
    for (String library : LIBRARIES) {
      String name = "/lib" + library + ".so";
      assertTrue(maps.contains(name), name);
      for (String line : maps.split("\n")) {
        assertTrue(!line.contains(name) || line.contains(expected.toRealPath() + "/shoal-"), line);
      }
    }
    assertArrayEquals(new String[0], expected.toFile().list());
  }

  @Test
  void loadsOnlyBundledLibrariesAndDeletesThem(
      @TempDir Path temporaryDirectory, @TempDir Path workingDirectory) throws Exception {
    assertLoadsFrom(temporaryDirectory, temporaryDirectory, workingDirectory);
  }

  @Test
  void fallsBackToTheWorkingDirectory(@TempDir Path workingDirectory) throws Exception {
    assertLoadsFrom(workingDirectory, workingDirectory.resolve("absent"), workingDirectory);
  }

  @Test
  void manifestOfAnExecutableJarEnablesNativeAccess(@TempDir Path directory) throws Exception {
    Manifest manifest = new Manifest();
    Attributes attributes = manifest.getMainAttributes();
    attributes.putValue("Manifest-Version", "1.0");
    attributes.putValue("Main-Class", OpenGroup.class.getName());
    attributes.putValue("Class-Path", getLocation(Group.class) + " " + getLocation(getClass()));
    attributes.putValue("Enable-Native-Access", "ALL-UNNAMED");
    Path jar = directory.resolve("application.jar");
    new JarOutputStream(Files.newOutputStream(jar), manifest).close();
    assertEquals(
        "", Subprocesses.run(new ProcessBuilder(Subprocesses.JAVA, "-jar", jar.toString())));
  }

  @Test
  void libraryWorksWithAWarningIfNativeAccessIsNotEnabled() throws Exception {
    String output =
        Subprocesses.run(
            new ProcessBuilder(
                Subprocesses.JAVA, "-cp", Subprocesses.CLASS_PATH, OpenGroup.class.getName()));
    assertTrue(output.contains("--enable-native-access=ALL-UNNAMED"), output);
  }

  @Test
  void eachClassLoaderGetsItsOwnCopy() throws Exception {
    URL[] classes = {getLocation(Group.class)};
    try (Group group = new Group();
        URLClassLoader loader = new URLClassLoader(classes, null)) {
      Object otherGroup = loader.loadClass(Group.class.getName()).getConstructor().newInstance();
      assertEquals(
          group.barrier().toString(),
          otherGroup.getClass().getMethod("barrier").invoke(otherGroup).toString());
      ((AutoCloseable) otherGroup).close();
    }
  }
}
