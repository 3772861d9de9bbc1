/**
 * The part of the YARN backend that needs Hadoop's client libraries. The {@code shoal} command runs
 * {@link dev.shoal.yarn.Client} and {@link dev.shoal.yarn.ApplicationMaster} as child processes,
 * and makes all decisions about the job itself. This package is not a public API. It runs in the
 * cluster's JVM, so it uses only Java 8.
 */
package dev.shoal.yarn;
