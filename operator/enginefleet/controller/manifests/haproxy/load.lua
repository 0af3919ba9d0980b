-- Remembers the load for the autoscaler: the arrivals of each second of its window, and each class's latest answers.
--
-- The routes turn this on. The history is kept here, so that the operator can restart, and need not ask often.

local json, pods, routes, rows = require("json"), require("pods"), require("routes"), require("rows")
local now = routes.now

local load = { has_risen = false }
local TICKS = 10 -- in a second

-- By tick, the requests that had arrived until then. By second and class, the answers.
local totals, first_tick, last_tick, answers = {}, nil, nil, {}
local reported_rate = 0

local function arrived()
  local entry = core.proxies.in_use.stktable:lookup("0")
  return entry and entry.http_req_cnt or 0
end

local function between(earlier, later)
  return (totals[later] - totals[math.max(earlier, first_tick)]) % 0x100000000
end

local function rate_over(seconds)
  return between(last_tick - seconds * TICKS, last_tick) / seconds
end

local function new_answers()
  return { answered = 0, timed = 0, seconds = 0, late = 0, podSeconds = 0, inFlightSeconds = 0, buckets = {} }
end

local function answers_of(group, second)
  answers[second] = answers[second] or {}
  answers[second][group.class] = answers[second][group.class] or new_answers()
  return answers[second][group.class]
end

-- A canary's pods may have another speed, and the autoscaler does not count on them.
local function is_counted(group)
  return last_tick and routes.current.load and group.pool == "main" and group.class ~= ""
end

-- A gRPC stream has no `seconds`, and a language model's first token shows only in an answer of server-sent events.
function load.note_answer(group, seconds, has_events)
  if not is_counted(group) then return end
  local own = answers_of(group, last_tick // TICKS)
  own.answered = own.answered + 1
  if not seconds or (routes.current.load.first_token and not has_events) then return end
  local bucket = routes.bucket_of(seconds)
  own.timed, own.seconds, own.buckets[bucket] = own.timed + 1, own.seconds + seconds, (own.buckets[bucket] or 0) + 1
  own.fastest = math.min(own.fastest or seconds, seconds)
  if seconds > routes.current.load.target then own.late = own.late + 1 end
end

core.register_fetches("has_target", function() return routes.current.load and 1 or 0 end)

function load.queued()
  local total = 0
  local function add(pool)
    for _, lane in ipairs({ "http_", "grpc_" }) do total = total + core.backends[lane .. pool]:get_stats().qcur end
  end
  add("main")
  add("canary")
  for _, pool in ipairs(pods.named_pools) do
    if pool.release then add(pool.name) end
  end
  return total
end

-- Whether requests queue, or clearly more arrive than when the operator last asked.
local function has_risen()
  for _, seconds in ipairs({ 1, 4 }) do
    local expected = reported_rate * seconds
    if rate_over(seconds) * seconds > 1.05 * expected + 3 * math.sqrt(expected + 1) then return true end
  end
  return load.queued() > 0
end

local function latest_answers(span)
  local sums, current = {}, last_tick // TICKS
  for second = current - span, current - 1 do
    for class, own in pairs(answers[second] or {}) do
      local sum = sums[class] or new_answers()
      for name, value in pairs(own) do
        if name == "buckets" then
          for bucket, count in pairs(value) do sum.buckets[bucket] = (sum.buckets[bucket] or 0) + count end
        elseif name == "fastest" then
          sum.fastest = math.min(sum.fastest or value, value)
        else
          sum[name] = sum[name] + value
        end
      end
      sums[class] = sum
    end
  end
  return sums
end

-- Returns a `RouterLoad`.
function load.report(held)
  local asked = routes.current.load
  if not (asked and last_tick) then return "null" end
  local arrivals = {}
  for age = 0, math.min(asked.window, (last_tick - first_tick) // TICKS) - 1 do
    table.insert(arrivals, between(last_tick - (age + 1) * TICKS, last_tick - age * TICKS))
  end
  reported_rate, load.has_risen = rate_over(4), false
  return ('{"arrivals":[%s],"spanSeconds":%d,"queued":%d,"classes":%s,"rowsPerRequest":%s}'):format(
    table.concat(arrivals, ","), asked.span, load.queued() + held, json.encode(latest_answers(asked.span)),
    rows.per_request or "null"
  )
end

local function sample_pods(second)
  local healthy, in_flight = pods.survey()
  for group, count in pairs(healthy) do
    if is_counted(group) then
      local own = answers_of(group, second)
      own.podSeconds, own.inFlightSeconds = own.podSeconds + count, own.inFlightSeconds + (in_flight[group] or 0)
    end
  end
end

local function tick(asked)
  local current, count = math.floor(now() * TICKS), arrived()
  local previous = last_tick or current - 1
  for each = previous + 1, current do totals[each] = count end
  first_tick, last_tick = first_tick or current, math.max(current, previous)
  while first_tick < last_tick - asked.window * TICKS do totals[first_tick], first_tick = nil, first_tick + 1 end
  load.has_risen = has_risen()
  if last_tick // TICKS == previous // TICKS then return end
  sample_pods(previous // TICKS)
  for second in pairs(answers) do
    if second < last_tick // TICKS - asked.span then answers[second] = nil end
  end
end

core.register_task(function()
  while true do
    if routes.current.load then
      local went_well, fault = pcall(tick, routes.current.load)
      if not went_well then core.Alert("Lua cannot follow the load: " .. tostring(fault)) end
      core.msleep(math.ceil((1 - now() * TICKS % 1) * 1000 / TICKS))
    else
      totals, first_tick, last_tick, answers, load.has_risen = {}, nil, nil, {}, false
      core.msleep(500)
    end
  end
end)

return load
