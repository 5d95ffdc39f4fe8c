-- A Wireshark dissector for amcell's wire. It finds framed links on any port, and
-- bare links on port 5348 or through "Decode As".
--
--   tshark -X lua_script:amcell.lua -r capture.pcap -V

local CELL = 53
local amcell = Proto("amcell", "amcell Active Messages")

local KINDS = { [0] = "request", "reply", "receipt", "control" }
local CONTROLS = { [0] = "link", "hello", "challenge", "join", "welcome", "refusal", "reset", "status" }
-- Control cells of type 7, by their choice.
local FOLLOWERS = { [0] = "status", "status", "ranges", "path challenge", "path response", "padding", "size acknowledgement", "Noise message" }
local RECEIPTS = { [0] = "handled", "unknown handler", "wrong size", "panicked", "too large", "overloaded", "reply too large" }
local REFUSALS = { [0] = "other version", "key required", "key unexpected", "wrong key", "too many peers",
    "encryption required", "cannot encrypt", "identity required", "identity unexpected", "wrong server", "unknown client",
    "not accepting" }
local FEATURES = {
    [0] = "none",
    [1] = "can encrypt",
    [2] = "needs encryption but lacks it",
    [3] = "encrypts",
    [7] = "encrypts with an identity",
}
-- The version in the link cell of an encrypted datagram.
local ENCRYPTED = 0x82

local f = {
    vpi = ProtoField.uint32("amcell.vpi", "VPI", base.DEC, nil, 0x0FF00000),
    vci = ProtoField.uint32("amcell.vci", "VCI", base.DEC, nil, 0x000FFFF0),
    hec = ProtoField.uint8("amcell.hec", "HEC", base.HEX),
    kind = ProtoField.uint8("amcell.kind", "Kind", base.DEC, KINDS, 0xC0),
    sequence = ProtoField.uint16("amcell.sequence", "Sequence", base.DEC, nil, 0x3FFF),
    handler = ProtoField.uint32("amcell.handler", "Handler", base.HEX),
    payload = ProtoField.bytes("amcell.payload", "Payload"),
    receipt = ProtoField.uint32("amcell.receipt", "Receipt", base.DEC, RECEIPTS),
    number = ProtoField.uint32("amcell.receipt.number", "Count or limit"),
    control = ProtoField.uint8("amcell.control", "Control", base.DEC, CONTROLS, 0x07),
    version = ProtoField.uint8("amcell.version", "Version"),
    newest = ProtoField.uint8("amcell.newest_format", "Newest format"),
    first_credit = ProtoField.uint16("amcell.first_credit", "First credit"),
    features = ProtoField.uint16("amcell.features", "Features", base.DEC, FEATURES, 0x07),
    door = ProtoField.uint64("amcell.door", "Door for shared memory", base.HEX),
    has_rings = ProtoField.bool("amcell.has_rings", "Shares memory", 16, nil, 0x08),
    noise = ProtoField.bytes("amcell.noise", "Part of a Noise message"),
    channel = ProtoField.uint32("amcell.channel", "Channel"),
    request_base = ProtoField.uint32("amcell.base.requests", "Request cells count from"),
    reply_base = ProtoField.uint32("amcell.base.replies", "Reply cells count from"),
    duplicates = ProtoField.uint16("amcell.duplicates", "Cells received twice"),
    saw_duplicate = ProtoField.bool("amcell.saw_duplicate", "Saw a duplicate", 8, nil, 0x10),
    no_channel = ProtoField.bool("amcell.no_channel", "No such channel", 8, nil, 0x20),
    others_cut = ProtoField.bool("amcell.others_cut", "Requests undelivered on other channels", 8, nil, 0x40),
    token = ProtoField.uint64("amcell.token", "Token", base.HEX),
    padding = ProtoField.uint64("amcell.padding", "Cells of padding received"),
    to = ProtoField.uint64("amcell.to", "To connection", base.HEX),
    from = ProtoField.uint64("amcell.from", "From connection", base.HEX),
    cookie = ProtoField.uint64("amcell.cookie", "Cookie", base.HEX),
    position = ProtoField.uint64("amcell.position", "Position"),
    refusal = ProtoField.uint8("amcell.refusal", "Reason", base.DEC, REFUSALS),
    limit = ProtoField.uint32("amcell.max_message", "Longest message"),
    tag = ProtoField.bytes("amcell.tag", "Tag"),
    requests = ProtoField.uint32("amcell.ack.requests", "Request cells received"),
    request_credit = ProtoField.uint32("amcell.ack.request_credit", "Request credit"),
    replies = ProtoField.uint32("amcell.ack.replies", "Reply cells received"),
    reply_credit = ProtoField.uint32("amcell.ack.reply_credit", "Reply credit"),
    probe = ProtoField.uint16("amcell.probe", "Probe"),
    echo = ProtoField.uint16("amcell.echo", "Answers probe"),
    closing = ProtoField.uint32("amcell.closing", "Closing after request cell"),
    cause = ProtoField.uint8("amcell.cause", "Cause of leaving"),
    gone = ProtoField.uint32("amcell.gone", "Gone, running no request cell from"),
    island = ProtoField.bytes("amcell.island", "Received beyond a gap"),
    length = ProtoField.uint8("amcell.length", "Length indicator", base.DEC, nil, 0xFC),
    crc = ProtoField.uint16("amcell.crc", "CRC-10", base.HEX, nil, 0x03FF),
}
amcell.fields = f
local damaged = ProtoExpert.new("amcell.damaged", "Wrong checksum", expert.group.CHECKSUM, expert.severity.ERROR)
amcell.experts = { damaged }

-- The remainder of `range`, taken as a polynomial, modulo one of degree `width`.
local function remainder(range, polynomial, width)
    local bytes, value = range:bytes(), 0
    for index = 0, bytes:len() - 1 do
        value = bit.bor(bit.lshift(value, 8), bytes:get_index(index))
        for shift = 7, 0, -1 do
            if bit.band(value, bit.lshift(1, width + shift)) ~= 0 then
                value = bit.bxor(value, bit.lshift(polynomial, shift))
            end
        end
    end
    return value
end

local function has_valid_hec(cell) return remainder(cell(0, 5), 0x107, 8) == 0x55 end
local function has_valid_crc(cell) return remainder(cell(5, 48), 0x633, 10) == 0 end

local function add_checksum(tree, field, range, is_valid)
    local item = tree:add(field, range):append_text(is_valid and " (correct)" or " (incorrect)")
    if not is_valid then item:add_proto_expert_info(damaged) end
end

-- Adds the fields of a status whose flags are set: those of both kinds of link, and `others`. Each entry is
-- the flags, the field, its first byte and its length.
local function add_flagged(tree, cell, others)
    local common = { { 1, f.probe, 7, 2 }, { 2, f.echo, 9, 2 }, { 8, f.cause, 7, 1 }, { 16, f.saw_duplicate, 6, 1 } }
    for _, entries in ipairs({ common, others }) do
        for _, entry in ipairs(entries) do
            if bit.band(cell(6, 1):uint(), entry[1]) ~= 0 then tree:add(entry[2], cell(entry[3], entry[4])) end
        end
    end
end

local function add_bare_status(tree, cell)
    add_flagged(tree, cell, { { 4, f.closing, 23, 4 }, { 8, f.gone, 23, 4 } })
    tree:add(f.requests, cell(11, 4))
    tree:add(f.request_credit, cell(15, 2))
    tree:add(f.replies, cell(17, 4))
    tree:add(f.reply_credit, cell(21, 2))
    for at = 27, 47, 4 do
        local place, length = cell(at, 2), cell(at + 2, 2):uint()
        if length > 0 then
            local text = (" (%d %s cells at +%d)"):format(length, KINDS[place:bitfield(0, 1)], place:bitfield(1, 15))
            tree:add(f.island, cell(at, 4)):append_text(text)
        end
    end
end

local function add_lanes(tree, cell)
    tree:add(f.position, cell(15, 4))
    tree:add(f.channel, cell(19, 4))
    for lane, fields in ipairs({ { f.request_base, f.requests, f.request_credit }, { f.reply_base, f.replies, f.reply_credit } }) do
        local at = 17 + 6 * lane
        tree:add(fields[1], cell(at, 2), cell(at, 2):bitfield(0, 12) * 8192)
        tree:add(fields[2], cell(at + 1, 4), cell(at + 1, 4):bitfield(4, 24))
        tree:add(fields[3], cell(at + 4, 2), bit.lshift(cell(at + 5, 1):uint(), cell(at + 4, 1):bitfield(4, 4)))
    end
end

local function add_ranges(tree, cell, first)
    for at = first, 45, 6 do
        local place, length = cell(at, 3), cell(at + 3, 3):uint()
        if length > 0 then
            local omission = place:bitfield(1, 1) == 1 and ", after ranges that are left out" or ""
            local text = (" (%d %s cells at +%d%s)"):format(length, KINDS[place:bitfield(0, 1)], place:bitfield(2, 22), omission)
            tree:add(f.island, cell(at, 6)):append_text(text)
        end
    end
end

local function add_status(tree, cell)
    add_flagged(tree, cell, {
        { 12, f.closing, 11, 4 }, { 8, f.gone, 15, 4 }, { 32, f.no_channel, 6, 1 }, { 64, f.others_cut, 6, 1 },
    })
    tree:add(f.duplicates, cell(19, 2))
    add_ranges(tree, cell, 21)
end

local function add_follower(tree, cell)
    local choice = cell(5, 1):bitfield(2, 3)
    if choice == 0 then add_bare_status(tree, cell) end
    if choice == 1 then add_status(tree, cell) end
    if choice == 2 then add_ranges(tree, cell, 9) end
    if choice == 3 or choice == 4 then tree:add(f.token, cell(7, 8)) end
    if choice == 6 then tree:add(f.padding, cell(7, 8)) end
    if choice == 7 then tree:add(f.noise, cell(7, math.min(cell(6, 1):uint(), 44))) end
    return FOLLOWERS[choice] or "unknown"
end

-- What the two 64-bit words of each link or set-up cell hold.
local WORDS = {
    link = { f.to }, hello = { nil, f.from }, challenge = { f.to, f.cookie },
    join = { f.cookie, f.from }, welcome = { f.to, f.from }, refusal = { f.to }, reset = { f.to },
}

local function add_control(tree, cell)
    local name = CONTROLS[cell(5, 1):bitfield(5, 3)]
    tree:add(f.control, cell(5, 1))
    if name == "status" then return add_follower(tree, cell) end
    local version = cell(6, 1):uint()
    tree:add(f.version, cell(6, 1))
    for index = 1, 2 do
        if WORDS[name][index] then tree:add(WORDS[name][index], cell(8 * index - 1, 8)) end
    end
    if name == "link" and (version == 2 or version == ENCRYPTED) then add_lanes(tree, cell) end
    if name == "hello" or name == "challenge" then
        tree:add(f.newest, cell(23, 1), math.max(1, cell(23, 1):uint()))
        tree:add(f.features, cell(24, 2))
    end
    if name == "challenge" then tree:add(f.door, cell(27, 8)) end
    if (name == "join" or name == "welcome") and version == 2 then
        tree:add(f.features, cell(23, 2))
        if name == "welcome" then tree:add(f.has_rings, cell(23, 2)) end
        tree:add(f.first_credit, cell(25, 2))
    end
    if name == "refusal" then tree:add(f.refusal, cell(22, 1)) end
    if name == "join" or name == "welcome" then tree:add(f.limit, cell(31, 4)) end
    tree:add(f.tag, cell(35, 16))
    return name
end

local function add_cell(root, cell, is_encrypted)
    local tree, name = root:add(amcell, cell(), "amcell"), KINDS[cell(5, 1):bitfield(0, 2)]
    tree:add(f.vpi, cell(0, 4))
    tree:add(f.vci, cell(0, 4))
    add_checksum(tree, f.hec, cell(4, 1), has_valid_hec(cell))
    if not is_encrypted then tree:add(f.kind, cell(5, 1)) end
    if is_encrypted then
        name = "encrypted"
    elseif name == "control" then
        name = add_control(tree, cell)
    elseif name == "receipt" then
        tree:add(f.sequence, cell(5, 2))
        tree:add(f.receipt, cell(7, 4))
        tree:add(f.number, cell(11, 4))
    else
        tree:add(f.sequence, cell(5, 2))
        tree:add(f.handler, cell(7, 4))
        local length = math.min(cell(51, 1):bitfield(0, 6), 40)
        if length > 0 then tree:add(f.payload, cell(11, length)) end
    end
    if not is_encrypted then tree:add(f.length, cell(51, 1)) end
    add_checksum(tree, f.crc, cell(51, 2), has_valid_crc(cell))
    tree:append_text(" " .. name)
    return name
end

function amcell.dissector(buffer, info, root)
    if buffer:len() == 0 or buffer:len() % CELL ~= 0 then return 0 end
    local counts, parts, is_encrypted = {}, {}, false
    for at = 0, buffer:len() - CELL, CELL do
        -- A capture can join datagrams, each of which starts with a cell on circuit 0.
        local is_first = buffer(at, 4):uint() == 0
        if is_first then is_encrypted = buffer(at + 5, 2):uint() == 0xC000 + ENCRYPTED end
        local name = add_cell(root, buffer(at, CELL):tvb(), is_encrypted and not is_first)
        if not counts[name] then parts[#parts + 1] = name end
        counts[name] = (counts[name] or 0) + 1
    end
    for index, name in ipairs(parts) do
        if counts[name] > 1 then parts[index] = name .. " x" .. counts[name] end
    end
    info.cols.protocol = "amcell"
    info.cols.info = table.concat(parts, ", ")
    return buffer:len()
end

DissectorTable.get("udp.port"):add(5348, amcell)
amcell:register_heuristic("udp", function(buffer, info, root)
    local is_link = buffer:len() >= CELL and buffer(0, 4):uint() == 0 and has_valid_hec(buffer) and has_valid_crc(buffer)
    return is_link and amcell.dissector(buffer, info, root) > 0
end)
