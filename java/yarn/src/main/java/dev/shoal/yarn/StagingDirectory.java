package dev.shoal.yarn;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.IOException;
import java.io.InputStream;
import java.io.OutputStream;
import java.nio.file.Files;
import java.util.HashMap;
import java.util.Map;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileStatus;
import org.apache.hadoop.fs.FileSystem;
import org.apache.hadoop.fs.LocalFileSystem;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.fs.permission.FsPermission;
import org.apache.hadoop.security.AccessControlException;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;

/**
 * An application's private directory on the cluster's file system. It holds archives, which YARN
 * unpacks in each container. Their names appear in YARN's shell script, so none comes from user
 * input.
 */
final class StagingDirectory {
  /** The archive with the command, its libraries, this jar and the job's configuration. */
  static final String RUNTIME = "runtime";

  private static final String ROOT_KEY = "shoal.yarn.staging-dir";
  private static final int COPY_BUFFER_BYTES = 1 << 16;

  /** Called between the blocks of an upload. Throwing cancels the upload. */
  interface CancellationCheck {
    void check() throws InterruptedException;
  }

  private final FileSystem fileSystem;
  private final Path directory;

  /** Stores the absolute root in {@code conf}, because the home directory may differ on a node. */
  StagingDirectory(Configuration conf, ApplicationId application) throws IOException {
    Path root = new Path(conf.getTrimmed(ROOT_KEY, ".shoal-staging"));
    FileSystem rootFileSystem = root.getFileSystem(conf);
    root = root.makeQualified(rootFileSystem.getUri(), rootFileSystem.getHomeDirectory());
    conf.set(ROOT_KEY, root.toString());
    fileSystem =
        rootFileSystem instanceof LocalFileSystem
            ? ((LocalFileSystem) rootFileSystem).getRaw()
            : rootFileSystem;
    directory = new Path(root, application.toString());
  }

  FileSystem getFileSystem() {
    return fileSystem;
  }

  Path getPath() {
    return directory;
  }

  /**
   * Uploads the archives in {@code uploadDirectory}, and each of its subdirectories as a tar
   * archive.
   */
  void upload(File uploadDirectory, CancellationCheck cancellation)
      throws IOException, InterruptedException {
    File[] entries = uploadDirectory.listFiles();
    if (entries == null) {
      throw new IOException("cannot read " + uploadDirectory);
    }
    createDirectory();
    for (File entry : entries) {
      Path target = new Path(directory, entry.getName() + (entry.isDirectory() ? ".tar" : ""));
      try (OutputStream out = fileSystem.create(target, false)) {
        if (entry.isDirectory()) {
          writeTar(entry, out, cancellation);
        } else {
          try (InputStream in = Files.newInputStream(entry.toPath())) {
            copy(in, out, cancellation);
          }
        }
      }
    }
  }

  private void createDirectory() throws IOException {
    String failure = "cannot create staging directory " + directory + " (set " + ROOT_KEY + ")";
    try {
      if (!FileSystem.mkdirs(fileSystem, directory, new FsPermission("700"))) {
        throw new IOException(failure);
      }
    } catch (AccessControlException e) {
      throw new IOException(failure + ": " + e.getMessage(), e);
    }
  }

  private static void copy(InputStream in, OutputStream out, CancellationCheck cancellation)
      throws IOException, InterruptedException {
    byte[] block = new byte[COPY_BUFFER_BYTES];
    for (int size = in.read(block); size >= 0; size = in.read(block)) {
      cancellation.check();
      out.write(block, 0, size);
    }
  }

  /**
   * Writes {@code links} to {@code out} as a tar archive, following symbolic links. The upload
   * directory is excluded, because a link may point to one of its ancestors.
   */
  private static void writeTar(File links, OutputStream out, CancellationCheck cancellation)
      throws IOException, InterruptedException {
    File uploadDirectory = links.getParentFile();
    File tarStderr = new File(uploadDirectory, ".tar-stderr");
    Process tar =
        new ProcessBuilder("tar", "--exclude=" + uploadDirectory.getName(), "-chf", "-", ".")
            .directory(links)
            .redirectError(tarStderr)
            .start();
    try (InputStream in = tar.getInputStream()) {
      copy(in, out, cancellation);
    }
    if (tar.waitFor() != 0) {
      throw new IOException(new String(Files.readAllBytes(tarStderr.toPath()), UTF_8));
    }
  }

  /** Returns the archives, keyed by the directory into which YARN unpacks each. */
  Map<String, LocalResource> listResources() throws IOException {
    Map<String, LocalResource> resources = new HashMap<>();
    for (FileStatus file : fileSystem.listStatus(directory)) {
      if (file.isDirectory()) {
        continue; // The driver's record.
      }
      resources.put(
          file.getPath().getName().split("\\.")[0],
          LocalResource.newInstance(
              URL.fromPath(file.getPath()),
              LocalResourceType.ARCHIVE,
              LocalResourceVisibility.APPLICATION,
              file.getLen(),
              file.getModificationTime()));
    }
    return resources;
  }

  /**
   * Deletes the directory. A failure is only a warning, so that it cannot mask the job's result.
   */
  void delete(LauncherChannel launcher) {
    try {
      fileSystem.delete(directory, true);
    } catch (IOException e) {
      launcher.sendLine(
          "warning", "cannot remove", directory + ":", LauncherChannel.describeFailure(e));
    }
  }
}
