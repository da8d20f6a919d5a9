package codec

import "slices"

// Projection is a list of member names that Select finds in one pass over an object, where Get would take a pass
// for each. The zero value is empty. Select is safe for concurrent use once all names are added.
type Projection struct {
	names []string
	// heads and links are a chained hash table of indexes into names, offset by 1 so that 0 ends a chain.
	heads [256]int32
	links []int32
}

// Member is the result of Select for one name.
type Member struct {
	// Value is what Get returns for the name.
	Value      Value
	IsRepeated bool
}

func hashName[T string | []byte](name T) uint8 {
	if len(name) == 0 {
		return 0
	}
	return uint8(len(name))*37 + name[0]*5 + name[len(name)-1]
}

// AddName adds name unless it is present, and returns its index among the results of Select.
func (p *Projection) AddName(name string) int {
	if i := slices.Index(p.names, name); i >= 0 {
		return i
	}
	p.names, p.links = append(p.names, name), append(p.links, p.heads[hashName(name)])
	p.heads[hashName(name)] = int32(len(p.names))
	return len(p.names) - 1
}

// Select appends one Member for each name to dst. object must be of kind Object.
func (p *Projection) Select(dst []Member, object Value) []Member {
	for range p.names {
		dst = append(dst, Member{})
	}
	selected, t := dst[len(dst)-len(p.names):], object.tree
	nodes := t.nodes[:t.nodes[object.index].next]
	for i := object.index + 1; int(i) < len(nodes); i = nodes[i].next {
		name := t.getName(&nodes[i])
		for link := p.heads[hashName(name)]; link > 0; link = p.links[link-1] {
			if p.names[link-1] == string(name) {
				selected[link-1] = Member{Value{t, i}, selected[link-1].Value.Exists()}
				break
			}
		}
	}
	return dst
}
