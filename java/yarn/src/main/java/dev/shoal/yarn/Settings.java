package dev.shoal.yarn;

import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.CommonConfigurationKeysPublic;

/** Replaces Hadoop's defaults, and leaves the values that the user or the cluster has set. */
final class Settings {
  private Settings() {}

  static boolean isDefault(Configuration conf, String key) {
    String[] sources = conf.getPropertySources(key);
    return sources == null || sources[sources.length - 1].endsWith("-default.xml");
  }

  static void overrideDefault(Configuration conf, String key, long value) {
    if (isDefault(conf, key)) {
      conf.setLong(key, value);
    }
  }

  /** Disables the IPC layer's connection retries, which multiply those of YARN's retry policy. */
  static void disableIpcRetries(Configuration conf) {
    overrideDefault(conf, CommonConfigurationKeysPublic.IPC_CLIENT_CONNECT_MAX_RETRIES_KEY, 0);
    overrideDefault(
        conf,
        CommonConfigurationKeysPublic.IPC_CLIENT_CONNECT_MAX_RETRIES_ON_SOCKET_TIMEOUTS_KEY,
        0);
  }
}
