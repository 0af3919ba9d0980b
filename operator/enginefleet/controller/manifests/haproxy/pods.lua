-- Keeps HAProxy's servers in step with the routes, and with DNS for the pods that start while the operator is down.
--
-- Each pod's launcher answers the agent check: `ready`, or `drain` once the pod stops or if it is another model's.
-- DNS may be 30 s behind, so a pod that only DNS knows gets no request before it has said `ready`.

local routes, run = require("routes"), require("commands").run

local pods = { by_name = {} }
local LANES = { "http", "grpc", "unqueued" }
local CHECKS = "check inter 1s fall 2 rise 1 agent-check agent-inter 1s agent-port 8003 agent-send "
  .. os.getenv("MODEL_UID")
-- A pod that started without a router ends each gRPC connection after a quarter of the drain, and a call that meets
-- that moment can be lost. So a connection takes calls only in the first fifth of that time. Without room for
-- the earlier ones, which are idle, HAProxy would close each new connection after its first call.
local GRPC = (" proto h2 pool-low-conn 32 pool-conn-name date(0,ms),div(%d)"):format(os.getenv("DRAIN_SECONDS") * 50)
-- A pod is given as much work as it does in this time, or its group's limit if that is more.
-- A latency target shortens it.
local WORK_SECONDS = tonumber(os.getenv("WORK_SECONDS"))
-- Longer than all of a request's tries to connect.
local RETIRED_SECONDS = 15

local servers, retired, count = {}, {}, 0

-- The pools for requests that name a release. Each has a key in the table `in_use`.
pods.named_pools = {}
for number = 1, 4 do pods.named_pools[number] = { name = "named" .. number, key = 1 + number, asked_at = 0 } end
local has_new_pool = false

function pods.assign(pool, release)
  pool.release, pool.is_filled, has_new_pool = release, false, true
end

local function addresses_in_dns()
  local found = {}
  for _, slot in pairs(core.backends.in_dns.servers) do
    local address = (slot:get_addr() or ""):match("^%[?([%x.:]+)%]?:8000$")
    if address then table.insert(found, address) end
  end
  return found
end

local function wanted_servers(in_dns, assigned)
  local wanted, current, pools = {}, routes.current, {}
  local function want(backend, address, group)
    wanted[backend .. " " .. address] = { backend = backend, address = address, group = group }
  end
  local function want_in(pool, address, group)
    pools[pool] = true
    for _, lane in ipairs(LANES) do want(lane .. "_" .. pool, address, group) end
  end
  for address, group in pairs(current.pods) do
    if group.pool ~= "none" then want_in(group.pool, address, group) end
    for pool, release in pairs(assigned) do
      if release == group.release and current.releases[release] then want_in(pool.name, address, group) end
    end
    if group.pool == "main" and os.getenv("STATEFUL") then want("stream_sequences", address, group) end
    if address == current.sequence_pod then
      want("http_sequences", address, group)
      want("grpc_sequences", address, group)
    end
  end
  for _, address in ipairs(in_dns) do
    if not current.pods[address] then want_in("main", address, routes.unknown) end
  end
  -- The requests that still wait for a canary which has gone are answered by the other pods.
  for _, backend in ipairs(pools.canary and {} or { "http_canary", "grpc_canary" }) do
    if core.backends[backend]:get_stats().qcur > 0 then
      for address, group in pairs(current.pods) do
        if group.pool == "main" then want(backend, address, group) end
      end
    end
  end
  return wanted
end

local function add(server)
  count = count + 1
  server.name, server.answered = "pod" .. count, 0
  server.is_for_sequences = server.backend:find("_sequences$") ~= nil
  server.is_queued = not server.is_for_sequences and server.backend:find("^unqueued") == nil
  server.id = server.backend .. "/" .. server.name
  local host = server.address:find(":") and "[" .. server.address .. "]" or server.address
  local target = server.backend:find("^http") and host .. ":8000" or host .. ":8001" .. GRPC
  local weight = server.is_for_sequences and " weight 0" or ""
  local reply = run(
    ("add server %s %s %s"):format(server.id, target .. weight, CHECKS),
    ("set server %s state drain"):format(server.id)
  )
  server.handle = core.backends[server.backend].servers[server.name]
  if not server.handle then return reply ~= "" and core.Warning("cannot add a pod: " .. reply) end
  pods.by_name[server.name] = server
  return server
end

local function tune(server)
  local weight = server.is_for_sequences and 0 or server.group.weight
  local seconds = routes.current.load and routes.current.load.work or WORK_SECONDS
  local limit = server.is_queued and math.max(server.group.limit, math.floor((server.rate or 0) * seconds)) or 0
  if weight ~= server.weight then server.handle:set_weight(tostring(weight)) end
  server.weight = weight
  if routes.current.pods[server.address] and not server.is_listed then server.handle:set_ready() end
  server.handle:set_maxconn(tostring(limit)) -- which also makes a server that has left `drain` take from the queue
end

-- New servers come first, so that no request finds a backend empty.
local function converge(in_dns)
  local assigned = {} -- a request may reassign a pool during any command, and during `get_stats`
  for _, pool in ipairs(pods.named_pools) do assigned[pool] = pool.release end
  local wanted = wanted_servers(in_dns, assigned)
  for key, entry in pairs(wanted) do
    local server, is_new = servers[key] or add(entry), not servers[key]
    if server then
      servers[key], server.group = server, entry.group
      if entry.group ~= routes.unknown then
        -- These outlast the pod's place in the routes, as its last requests may.
        server.release, server.class = entry.group.release, entry.group.class
        server.pod = routes.current.names[entry.address]
      elseif is_new and not routes.are_frozen then
        server.release = routes.current.release_in_dns
      end
      tune(server)
      if is_new then
        run("enable health " .. server.id, "enable agent " .. server.id)
        server.handle:agent_force_up() -- or a pod that fails its health check once would never be up again
      end
    end
  end
  for key, server in pairs(servers) do
    local is_listed = routes.current.pods[server.address] ~= nil
    if not wanted[key] then
      run("disable agent " .. server.id, "disable server " .. server.id)
      servers[key], retired[server] = nil, routes.now()
    elseif server.is_listed and not is_listed then
      server.handle:set_drain()
    end
    server.is_listed = is_listed
  end
  for pool, release in pairs(assigned) do pool.is_filled = pool.release == release end
end

-- HAProxy refuses to delete a server that still has a request. Before its fix of July 2026, it overlooks a request that
-- is between two tries to connect, which then uses freed memory.
local function forget_retired()
  for server, since in pairs(retired) do
    local is_unused = routes.now() > since + RETIRED_SECONDS and server.handle:get_cur_sess() == 0
    if is_unused and run("del server " .. server.id):find("deleted") then
      retired[server], pods.by_name[server.name] = nil, nil
    end
  end
end

-- Triton does not exit while an HTTP connection is open, so idle ones would keep a stopping pod's GPU for up to 30 s.
-- HAProxy closes them only at the moment when a server enters maintenance, and a request may end after that.
local function close_idle_connections()
  for _, server in pairs(pods.by_name) do
    local is_stopping = retired[server] or (not server.is_for_sequences and server.handle:is_draining())
    if is_stopping and server.backend:find("^http") and server.handle:get_stats().srv_icur > 0 then
      server.handle:set_drain()
      server.handle:set_maint()
      if not retired[server] then server.handle:set_drain() end
    end
  end
end

function pods.is_up(server)
  return server.handle:get_stats().status:find("^UP") ~= nil
end

function pods.of(backend)
  local found = {}
  for _, server in pairs(servers) do
    if server.backend == backend then table.insert(found, server) end
  end
  return found
end

-- By group, the pods that pass the health check and the requests that pods have. Then the number of such pods, and
-- of those that should pass.
function pods.survey()
  local healthy, in_flight, reached, expected = {}, {}, 0, 0
  local all = {} -- in HAProxy 3.2, `get_stats` lets the task run that changes the table
  for _, server in pairs(pods.by_name) do table.insert(all, server) end
  for _, server in ipairs(all) do
    local group = server.group
    in_flight[group] = (in_flight[group] or 0) + (server.handle:get_cur_sess() or 0)
    local is_current = pods.by_name[server.name] and not retired[server]
    if server.backend == "http_" .. group.pool and is_current and not server.handle:is_draining() then
      local stats = server.handle:get_stats()
      expected = expected + (server.is_listed and 1 or 0)
      if stats and stats.status:find("^UP") and (stats.check_status or ""):find("L7OK") then
        healthy[group], reached = (healthy[group] or 0) + 1, reached + 1
      end
    end
  end
  return healthy, in_flight, reached, expected
end

local function aim_metrics()
  local any = core.backends.triton_metrics.servers.any
  for _, server in ipairs(pods.of("http_main")) do
    if pods.is_up(server) then
      any:set_addr(server.address)
      return any:set_ready()
    end
  end
  any:set_maint()
end

local in_dns, next_second = {}, 0

local function follow()
  local has_changed, is_due = routes.reload(), routes.now() >= next_second
  if is_due then
    in_dns, next_second = addresses_in_dns(), routes.now() + 1
    for _, server in pairs(servers) do server.rate, server.answered = server.answered, 0 end
    forget_retired()
  end
  if has_changed or is_due or has_new_pool then
    has_new_pool = false
    converge(in_dns)
    close_idle_connections()
    aim_metrics()
    pods.routes = routes.current
  end
end

-- HAProxy would end the task at its first error, and the router would keep its pods for ever.
core.register_task(function()
  while true do
    local went_well, fault = pcall(follow)
    if not went_well then core.Alert("Lua cannot follow the routes: " .. tostring(fault)) end
    core.msleep(100)
  end
end)

return pods
