-- Gives HAProxy the certificate of the TLS Secret, and each renewal. A bad one leaves the last good one in place.

local commands, secrets = require("commands"), require("secrets")

local DIRECTORY, SLOT = os.getenv("TLS"), "/etc/router/placeholder.pem"
-- A command must fit one of HAProxy's buffers.
local MOST_BYTES = 15000
local MONTHS = "JanFebMarAprMayJunJulAugSepOctNovDec"

-- The kubelet swaps both files at once. If the certificate is the same after the key was read, they belong together.
local function read_pair()
  local chain, key
  repeat
    chain, key = secrets.read(DIRECTORY .. "/..data/tls.crt"), secrets.read(DIRECTORY .. "/..data/tls.key")
  until chain == secrets.read(DIRECTORY .. "/..data/tls.crt")
  return chain or "", key or ""
end

-- Only base64 is passed on, since an empty line would end the command, and what follows it would be run.
local function pem_blocks(text, wanted)
  local blocks = {}
  for label, body in text:gmatch("%-%-%-%-%-BEGIN ([%u ]+)%-%-%-%-%-([%w+/=%s]+)%-%-%-%-%-END %1%-%-%-%-%-") do
    if label:find(wanted) and not label:find("ENCRYPTED") then
      local lines = body:gsub("%s", ""):gsub(("."):rep(64), "%0\n"):gsub("\n$", "")
      table.insert(blocks, ("-----BEGIN %s-----\n%s\n-----END %s-----\n"):format(label, lines, label))
    end
  end
  return blocks
end

-- Times are in UTC, in a form that compares as text.
local function present()
  return os.date("!%Y-%m-%d %H:%M:%S")
end

local function time_in(description, field)
  local month, day, time, year = description:match(field .. ": (%a+) +(%d+) ([%d:]+) (%d+)")
  return month and ("%s-%02d-%02d %s"):format(year, MONTHS:find(month) // 3 + 1, day, time)
end

-- The end of the certificate that is being served, if there is one.
local served_until

local function is_usable()
  return served_until ~= nil and present() <= served_until
end

-- Returns what is wrong, and whether to try again. HAProxy's own replies are not passed on, since they may quote the key.
local function install(chain, key)
  local certificates, keys = pem_blocks(chain, "^CERTIFICATE$"), pem_blocks(key, "PRIVATE KEY$")
  if #certificates == 0 then return "tls.crt holds no certificate in PEM form" end
  if #keys == 0 then return "tls.key holds no unencrypted private key in PEM form" end
  local payload = table.concat(certificates) .. keys[1]
  if #payload > MOST_BYTES then return ("tls.crt and tls.key have over %d bytes together"):format(MOST_BYTES) end
  commands.run("abort ssl cert " .. SLOT)
  local reply = commands.run(("set ssl cert %s <<\n%s"):format(SLOT, payload))
  if not reply:find("Transaction created") then return "tls.crt or tls.key cannot be decoded", reply == "" end
  local description = commands.run("show ssl cert *" .. SLOT)
  local from, to = time_in(description, "notBefore"), time_in(description, "notAfter")
  if not (from and to) then return "tls.crt has no period of validity", true end
  if to < present() then return ("tls.crt expired at %s UTC"):format(to) end
  if is_usable() and from > present() then return ("tls.crt is not valid before %s UTC"):format(from), true end
  reply = commands.run("commit ssl cert " .. SLOT)
  if reply:find("inconsistencies") then return "tls.key is not the key of the first certificate in tls.crt" end
  if not reply:find("Success") then return "OpenSSL refuses the certificate, whose key or signature may be too weak" end
  served_until = to
  core.set_map("virt@tls", "certificate", "installed") -- which opens the ports
end

local tried, fault, is_passing

secrets.follow("tls", function()
  local chain, key = read_pair()
  if chain == "" and key == "" then
    return secrets.report("tls", is_usable(), "missing", "it does not exist, or has neither tls.crt nor tls.key")
  end
  if tried ~= chain .. key or is_passing then
    fault, is_passing = install(chain, key)
    tried = chain .. key
  end
  local detail = fault or not is_usable() and ("tls.crt expired at %s UTC"):format(served_until) or nil
  secrets.report("tls", is_usable(), detail and "malformed", detail)
end)
