<?xml version="1.0" encoding="UTF-8"?>
<configuration>
  <!-- A default resource, since the web proxy loads its own configuration. AdminServer sets the property. -->
  <property name="yarn.resourcemanager.application-https.policy" value="${shoal.https-policy}"/>
</configuration>
