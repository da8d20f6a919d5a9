package mysql

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"time"

	gomysql "github.com/go-mysql-org/go-mysql/mysql"

	"tallygate/internal/database"
)

// Position implements database.Position for a binlog. The zero value is before all transactions.
type Position struct {
	// GTIDs has every preceding transaction, and is valid on each server of a replication topology.
	// If it is nil, the position is a file position, which is valid only on Server.
	GTIDs gomysql.GTIDSet `json:"-"`
	// Server is the value of Conn.GetIdentityVariable.
	Server string `json:"server,omitempty"`
	File   string `json:"file,omitempty"`
	Offset uint64 `json:"offset,omitempty"`
}

// Clone returns a deep copy.
func (p *Position) Clone() *Position {
	clone := *p
	if p.GTIDs != nil {
		clone.GTIDs = p.GTIDs.Clone()
	}
	return &clone
}

func (p *Position) Contains(other database.Position) bool {
	o := other.(*Position)
	if o.GTIDs != nil {
		return p.GTIDs != nil && p.GTIDs.Contain(o.GTIDs)
	}
	return p.Server == o.Server && cmp.Or(CompareFileNames(p.File, o.File), cmp.Compare(p.Offset, o.Offset)) >= 0
}

// CompareFileNames orders one server's binlog file names, whose sequence number grows a digit after 999999.
func CompareFileNames(a, b string) int { return cmp.Or(cmp.Compare(len(a), len(b)), cmp.Compare(a, b)) }

func (p *Position) String() string {
	if p.GTIDs != nil {
		return p.GTIDs.String()
	}
	return fmt.Sprintf("%s:%d", p.File, p.Offset)
}

// positionFields has the fields of Position without its JSON methods.
type positionFields Position

type storedPosition struct {
	Flavor  string `json:"flavor,omitempty"`
	GTIDSet string `json:"gtids,omitempty"`
	*positionFields
}

func (p *Position) MarshalJSON() ([]byte, error) {
	stored := storedPosition{positionFields: (*positionFields)(p)}
	if p.GTIDs != nil {
		_, isMariaDB := p.GTIDs.(*gomysql.MariadbGTIDSet)
		stored.Flavor, stored.GTIDSet = GetFlavor(isMariaDB), p.GTIDs.String()
	}
	return json.Marshal(stored)
}

func (p *Position) UnmarshalJSON(data []byte) error {
	*p = Position{}
	stored := storedPosition{positionFields: (*positionFields)(p)}
	err := json.Unmarshal(data, &stored)
	if err == nil && stored.Flavor != "" {
		p.GTIDs, err = gomysql.ParseGTIDSet(stored.Flavor, stored.GTIDSet)
	}
	return err
}

// GetFlavor returns go-mysql's name for MariaDB or MySQL.
func GetFlavor(isMariaDB bool) string {
	if isMariaDB {
		return gomysql.MariaDBFlavor
	}
	return gomysql.MySQLFlavor
}

// GetIdentityVariable returns the system variable that distinguishes servers behind one address.
func (c *Conn) GetIdentityVariable() string {
	if c.IsMariaDB {
		return "@@server_id"
	}
	return "@@server_uuid"
}

// WaitForPosition needs no privilege.
func (c *Conn) WaitForPosition(ctx context.Context, position database.Position, timeout time.Duration) error {
	p := position.(*Position)
	if server, err := c.QueryValue(ctx, c.GetIdentityVariable()); err != nil || server == p.Server {
		return err
	}
	var condition string
	switch {
	case p.GTIDs == nil && c.IsMySQLAtLeast("8.0.26"):
		condition = fmt.Sprintf("SOURCE_POS_WAIT(_utf8mb4 x'%x', %d, %f) >= 0", p.File, p.Offset, timeout.Seconds())
	case p.GTIDs == nil:
		condition = fmt.Sprintf("MASTER_POS_WAIT(_utf8mb4 x'%x', %d, %f) >= 0", p.File, p.Offset, timeout.Seconds())
	case c.IsMariaDB:
		condition = fmt.Sprintf("MASTER_GTID_WAIT(_utf8mb4 x'%x', %f) = 0", p.String(), timeout.Seconds())
	default:
		condition = fmt.Sprintf("WAIT_FOR_EXECUTED_GTID_SET(_utf8mb4 x'%x', %f) = 0", p.String(), timeout.Seconds())
	}
	if isApplied, err := c.QueryValue(ctx, condition); err != nil || isApplied == "1" {
		return err
	}
	return fmt.Errorf("%s has not applied the captured position %s within %s", c.Host, p, timeout)
}
