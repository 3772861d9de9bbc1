target_sources(shoal_objects PRIVATE
  common/actions.c
  common/spec.c
  common/text.c
  job/admission.c
  job/agents.c
  job/external_tasks.c
  job/job.c
  job/job_state.c
  job/policy.c
  job/restart.c
  job/scale.c
  job/shutdown.c
  job/slots.c
  job/task.c
  job/task_start.c
  members/decision.c
  members/member_record.c
  members/membership.c
  members/recovery_round.c
  members/straggler.c
  monitor/event_writer.c
  monitor/report.c
  monitor/status.c
  service/embedded.c
  service/service.c
  service/streams.c)

# The report's page becomes "driver/page.h": two strings, between which a job's data goes.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS
  monitor/page/page.html monitor/page/page.css monitor/page/page.js)
file(READ monitor/page/page.html html)
file(READ monitor/page/page.css STYLE)
file(READ monitor/page/page.js SCRIPT)
string(REGEX MATCH "^(.*)@DATA@(.*)$" html "${html}")
set(BEFORE "${CMAKE_MATCH_1}")
set(AFTER "${CMAKE_MATCH_2}")
foreach(part BEFORE AFTER)
  string(CONFIGURE "${${part}}" text @ONLY)
  string(HEX "${text}" text)
  string(REGEX REPLACE ".." "0x\\0," ${part} "${text}")
endforeach()
file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/generated/driver/page.h CONTENT [[
static const unsigned char PAGE_BEFORE_DATA[] = {@BEFORE@ 0};
static const unsigned char PAGE_AFTER_DATA[] = {@AFTER@ 0};
]])
