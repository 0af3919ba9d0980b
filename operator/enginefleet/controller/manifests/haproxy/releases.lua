-- Sends a request that names a release to that release's pods, and to no others.
--
-- Neither the main nor the canary pool will do, since another release's pods may join it while the request waits. So
-- a release gets one of the named pools when a request first asks for it, and keeps it until another needs it.

local pods, requests, routes = require("pods"), require("requests"), require("routes")
local now = routes.now

local releases = {}
-- pods.lua fills a pool in a fraction of this time.
local FILL_SECONDS = 5
local MOST_QUEUED = 2000

local function pool_of(release)
  local spare
  for _, pool in ipairs(pods.named_pools) do
    if pool.release == release then return pool end
    local is_idle = pool.asked_at < now() - 1 and requests.in_use(tostring(pool.key)) == 0
    if is_idle and (not spare or pool.asked_at < spare.asked_at) then spare = pool end
  end
  if spare then pods.assign(spare, release) end
  return spare
end

local function is_unknown(release)
  return routes.current.id and not routes.current.releases[release]
end

local function filled_pool(release)
  local pool = routes.current.releases[release] and pool_of(release)
  if not pool then return end
  pool.asked_at = now()
  return pool.is_filled and pool or nil
end

function releases.asked_for(txn)
  local release = (txn.f:req_fhdr("enginefleet-release") or ""):lower()
  return release ~= "" and release or nil
end

core.register_action("find_release", { "http-req" }, function(txn, patience)
  local release, lane, deadline = releases.asked_for(txn), txn:get_var("txn.lane"), now() + FILL_SECONDS
  local function ready_pool()
    local pool = filled_pool(release)
    return pool and txn.f:nbsrv(lane .. "_" .. pool.name) > 0 and pool
  end
  while routes.current.releases[release] and not filled_pool(release) and now() < deadline do core.msleep(5) end
  if patience == "hold" then
    requests.hold_until(txn, function()
      return ready_pool() or is_unknown(release) or requests.would_wait_in_vain()
    end)
  end
  local pool = ready_pool()
  if is_unknown(release) then
    local known = table.concat(routes.current.releases, ", ")
    txn:set_var("txn.no_release", 1)
    txn:set_var("txn.refusal", "the model serves no release of that name, only: " .. known)
  elseif pool then
    txn:set_var("txn.pool", pool.name)
    txn:set_var("txn.pool_key", pool.key)
    if txn.f:queue(lane .. "_" .. pool.name) >= MOST_QUEUED then requests.refuse_as_busy(txn) end
  end
end, 1)

return releases
