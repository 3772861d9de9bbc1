<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <!-- Loopback only, on free ports. -->
  <property name="yarn.resourcemanager.hostname" value="localhost"/>
  <property name="yarn.resourcemanager.bind-host" value="localhost"/>
  <property name="yarn.nodemanager.hostname" value="localhost"/>
  <property name="yarn.nodemanager.bind-host" value="localhost"/>
  <property name="yarn.scheduler.include-port-in-node-name" value="true"/>

  <!-- Capacity for many concurrent small jobs. Nothing checks that the memory and GPUs exist. -->
  <property name="yarn.minicluster.yarn.nodemanager.resource.memory-mb" value="32768"/>
  <property name="yarn.nodemanager.resource.cpu-vcores" value="64"/>
  <property name="yarn.resource-types" value="yarn.io/gpu"/>
  <property name="yarn.nodemanager.resource-type.yarn.io/gpu" value="2"/>
  <property name="yarn.resource-types.yarn.io/gpu.maximum-allocation" value="2"/>
  <property name="yarn.scheduler.minimum-allocation-mb" value="64"/>
  <property name="yarn.nodemanager.disk-health-checker.enable" value="false"/>
  <property name="yarn.nodemanager.disk-health-checker.max-disk-utilization-per-disk-percentage" value="100"/>

  <!-- Containers that exceed their memory limit are killed. -->
  <property name="yarn.minicluster.control-resource-monitoring" value="true"/>
  <property name="yarn.nodemanager.pmem-check-enabled" value="true"/>
  <property name="yarn.nodemanager.resource.memory.enforced" value="false"/>
  <property name="yarn.nodemanager.vmem-check-enabled" value="false"/>
  <property name="yarn.nodemanager.container-monitor.interval-ms" value="2000"/>

  <!-- The queues "small" and "tight" each hold an ApplicationMaster and two tasks of 2 GiB. -->
  <property name="yarn.node-labels.enabled" value="true"/>
  <property name="yarn.node-labels.fs-store.root-dir" value="file://${user.dir}/labels"/>
  <property name="yarn.scheduler.capacity.root.queues" value="default,small,tight,labelled"/>
  <property name="yarn.scheduler.capacity.root.default.capacity" value="84"/>
  <property name="yarn.scheduler.capacity.root.default.user-limit-factor" value="2"/>
  <property name="yarn.scheduler.capacity.root.small.capacity" value="8"/>
  <property name="yarn.scheduler.capacity.root.small.maximum-capacity" value="8"/>
  <property name="yarn.scheduler.capacity.root.tight.capacity" value="8"/>
  <property name="yarn.scheduler.capacity.root.tight.maximum-capacity" value="8"/>
  <property name="yarn.scheduler.capacity.root.accessible-node-labels.fast.capacity" value="100"/>
  <property name="yarn.scheduler.capacity.root.default.accessible-node-labels.fast.capacity" value="50"/>
  <property name="yarn.scheduler.capacity.maximum-am-resource-percent" value="1"/>
  <property name="yarn.scheduler.capacity.node-locality-delay" value="-1"/>
  <property name="yarn.scheduler.capacity.resource-calculator" value="org.apache.hadoop.yarn.util.resource.DominantResourceCalculator"/>

  <!-- The queue "labelled" has capacity only on nodes with the label "fast". -->
  <property name="yarn.scheduler.capacity.root.labelled.capacity" value="0"/>
  <property name="yarn.scheduler.capacity.root.labelled.maximum-capacity" value="0"/>
  <property name="yarn.scheduler.capacity.root.labelled.accessible-node-labels.fast.capacity" value="50"/>

  <!-- Short heartbeat intervals and small thread pools. -->
  <property name="yarn.resourcemanager.nodemanagers.heartbeat-interval-ms" value="100"/>
  <property name="yarn.resourcemanager.client.thread-count" value="4"/>
  <property name="yarn.resourcemanager.scheduler.client.thread-count" value="4"/>
  <property name="yarn.resourcemanager.resource-tracker.client.thread-count" value="2"/>
  <property name="yarn.nodemanager.container-manager.thread-count" value="4"/>
</configuration>
